"""Compression of the worst results, so that a diverged run does not set the scale for the rest."""

import numpy as np
from scipy.stats import norm

_HEAVY = 10  # a tail reaches this many times as far above the best result as its knee does
_GAP = 100  # a gap of this factor parts the good runs from the diverged, however few they are
_CLOSE = 0.1  # an error in the good results that is small, as a share of their range


def compress(y: np.ndarray, knee: float) -> np.ndarray:
    """The identity up to `knee`. Above it the order is kept, within twice the knee's height."""
    height, excess = knee - y.min(), np.maximum(y - knee, 0)
    return np.minimum(y, knee) + height * (excess / (height + excess))


def knees(y: np.ndarray) -> np.ndarray:
    """The results, in rising order, above which a heavy tail may start. None for a light tail."""
    values = np.unique(y)[1:]
    if not len(values):
        return values
    heights = values - y.min()
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="lower")
    before_a_gap = values[1:-1][heights[2:] / _GAP > heights[1:-1]]
    candidates = np.union1d(quartiles, before_a_gap[:1])
    return candidates[candidates - y.min() < heights[-1] / _HEAVY]


def resolves(y: np.ndarray, mean: np.ndarray, threshold: float) -> bool:
    """Whether predictions tell the values up to `threshold` apart, despite the tail."""
    good = y <= threshold
    return np.abs(y - mean)[good].mean() < _CLOSE * (threshold - y.min())


def censored_log_score(
    y: np.ndarray, mean: np.ndarray, deviation: np.ndarray, threshold: float
) -> float:
    """The normal log-likelihood of each value up to `threshold`, and of the rest exceeding it.

    No compression with a knee from `threshold` up changes these facts, so such models compare.
    """
    good = y <= threshold
    exact = norm.logpdf(y[good], mean[good], deviation[good])
    return exact.sum() + norm.logsf(threshold, mean[~good], deviation[~good]).sum()
