"""ProBO beside NNI's, Optuna's and BoTorch's optimisers: `python -m benchmarks.probo --help`."""
