"""Maximum likelihood under Lightning: the evaluator, the optimiser, batches and the loop."""
