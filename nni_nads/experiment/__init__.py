"""A run under `nnictl`: the tuner that stages it, and the trial that runs one stage."""
