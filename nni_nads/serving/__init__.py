"""A detector at work: streamed verdicts, shards, and exports."""
