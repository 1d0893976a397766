"""Acquisition functions, estimated from a model's simulated outcomes. Lower is always better.

Each reduces `y`, of shape (draws, ...), over its first axis. They take means rather than sums, so
that values from different numbers of draws are comparable.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

CONFIDENCE_DEVIATIONS = 2.0
CONFIDENCE_QUANTILE = 0.05


def expected_improvement(y: np.ndarray, incumbent: float) -> np.ndarray:
    """Return minus the expected improvement, -E[max(incumbent - y, 0)], or else the shortfall."""
    return np.minimum(y - incumbent, 0.0).mean(axis=0) + _shortfall(y, incumbent)


def probability_of_improvement(y: np.ndarray, incumbent: float) -> np.ndarray:
    """Return minus the probability of improvement, -P(y < incumbent), or else the shortfall."""
    return -(y < incumbent).mean(axis=0) + _shortfall(y, incumbent)


def _shortfall(y: np.ndarray, incumbent: float) -> np.ndarray:
    """Return how far the best draw is from improving, which is zero if any draw improves.

    Late in a search no draw may improve at any candidate. They would all tie at zero without this,
    and an arbitrary one would be evaluated.
    """
    return np.maximum(y.min(axis=0) - incumbent, 0.0)


def deviation_bound(y: np.ndarray, incumbent: float) -> np.ndarray:
    """Return the lower confidence bound E[y] - 2 sd[y]."""
    return y.mean(axis=0) - CONFIDENCE_DEVIATIONS * y.std(axis=0)


def quantile_bound(y: np.ndarray, incumbent: float) -> np.ndarray:
    """Return the 5% quantile of y, a bound that suits skewed and multimodal predictions."""
    return np.quantile(y, CONFIDENCE_QUANTILE, axis=0)


def mean(y: np.ndarray, incumbent: float) -> np.ndarray:
    """Return E[y], which is Thompson sampling when all draws share one latent function."""
    return y.mean(axis=0)


@dataclass(frozen=True)
class Acquisition:
    statistic: Callable[[np.ndarray, float], np.ndarray]
    one_function: bool = False
    """Whether all draws share one z, as in Thompson sampling."""


ACQUISITIONS = {
    "ei": Acquisition(expected_improvement),
    "pi": Acquisition(probability_of_improvement),
    "lcb": Acquisition(deviation_bound),
    "quantile": Acquisition(quantile_bound),
    "ts": Acquisition(mean, one_function=True),
}
