"""The name under which benchmarks/hub_ensemble.py imports `Retrainer`."""

from .retraining import Retrainer as Recipe

__all__ = ["Recipe"]
