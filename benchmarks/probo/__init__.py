"""ProBO beside NNI's and Optuna's tuners: `python -m benchmarks.probo --help`."""
