"""Split-conformal p-values, and the decisions that they license."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ..errors import NadsError

_ROUNDING = 1e-9


def p_values(scores: ArrayLike, calibration: ArrayLike) -> np.ndarray:
    """The share of normal items that score at least as high, counting the item itself.

    For a fresh normal item, P(p <= rate) <= rate. An infinite score (an unreadable item) gets 0.
    """
    normal = np.sort(calibration)
    at_least = len(normal) - np.searchsorted(normal, scores, side="left")
    return np.where(np.isfinite(scores), (1 + at_least) / (1 + len(normal)), 0.0)


def items_needed(rate: float) -> int:
    """The fewest calibration items with which a p-value can reach `rate`."""
    if not 0 < rate < 1:
        raise NadsError(f"A rate lies between 0 and 1, such as 0.05 for 5%, but got {rate}.")
    return math.ceil(1 / rate - _ROUNDING) - 1


def rank(count: int, rate: float) -> int:
    """Which of `count` calibration scores, from the highest, is the threshold for `rate`."""
    return math.floor(rate * (count + 1) + _ROUNDING)


def threshold(calibration: ArrayLike, rate: float) -> float:
    """A score above this has a p-value of at most `rate`."""
    normal = np.sort(calibration)
    if len(normal) < items_needed(rate):
        lowest = math.ceil(1000 / (len(normal) + 1)) / 1000
        raise NadsError(
            f"A false-alarm rate of {rate:g} needs at least {items_needed(rate)} calibration "
            f"items, and there are {len(normal)}. Ask for {lowest:g} or more, or calibrate on "
            "more normal items with `nads calibrate`."
        )
    return float(normal[-rank(len(normal), rate)])


def discoveries(p: np.ndarray, rate: float) -> np.ndarray:
    """Flags of which at most the share `rate` is expected to be false (Benjamini-Hochberg).

    Unreadable items are flagged, but do not loosen the test for the others.
    """
    items_needed(rate)
    ordered = np.sort(p[p > 0])
    passing = ordered[ordered <= rate * np.arange(1, len(ordered) + 1) / max(1, len(ordered))]
    return p <= passing.max(initial=0.0)
