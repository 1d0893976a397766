"""Split-conformal p-values, and the decisions that they license."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import NadsError

_ROUNDING = 1e-9


def p_values(scores: ArrayLike, calibration: ArrayLike) -> np.ndarray:
    """The share of normal items that score at least as high, counting the item itself.

    For a fresh normal item, P(p <= rate) <= rate. An infinite score (an unreadable item) gets 0.
    """
    values, normal = (torch.from_numpy(np.array(own, float)) for own in (scores, calibration))
    return tensor_p_values(values, normal.sort().values).numpy()


def tensor_p_values(scores: Tensor, ascending: Tensor) -> Tensor:
    """`p_values` in a form that can be exported."""
    if torch.compiler.is_compiling():  # ONNX has no binary search
        lower = (ascending < scores[:, None]).sum(1)
    else:
        lower = torch.searchsorted(ascending, scores)
    at_least = len(ascending) - lower
    return torch.where(scores.isfinite(), (1 + at_least).double() / (1 + len(ascending)), 0.0)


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


def above_rounding(calibration: ArrayLike) -> np.ndarray:
    """Slightly higher, so that a repeat of a calibration item ties with it in any batch."""
    scores = np.array(calibration)
    low, high = np.quantile(scores, [0.1, 0.9]) if len(scores) else (0, 0)
    return scores + 1e-4 * np.abs(scores) + 7e-4 * min(1.0, high - low or 1.0)


def discoveries(p: np.ndarray, rate: float) -> np.ndarray:
    """Flags of which at most the share `rate` is expected to be false (Benjamini-Hochberg).

    Unreadable items are flagged, but do not loosen the test for the others.
    """
    items_needed(rate)
    from scipy.stats import false_discovery_control  # takes a second, which scoring does without

    flags = p == 0
    if not flags.all():
        flags[p > 0] = false_discovery_control(p[p > 0]) <= rate * (1 + _ROUNDING)
    return flags
