"""Conformal p-values, thresholds and false-discovery control."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import BaseModel
from torch import Tensor

from ..errors import NadsError

_ROUNDING = 1e-9


class Smoothing(BaseModel, frozen=True):
    """The assumptions of `smoothed`. A detector stores them, since its verdicts depend on them."""

    points: int = 999  # the fewest quantiles
    suspects_room: float = 2 / 3  # the most of a rate that is kept for suspects
    suspects_fence: float = 3.0  # interquartile ranges above the upper quartile: Tukey's "far out"
    skewness: float = 1.14  # Gumbel's law has this, and a score is that of an item's oddest place
    prior_spread: float = 0.2  # of few scores, as a share of their mean,
    prior_items: int = 2  # with the weight of so many


_TODAYS = Smoothing()


def p_values(scores: ArrayLike, calibration: ArrayLike) -> np.ndarray:
    """Return the share of normal items that score at least as high, counting the item itself.

    For a fresh normal item, P(p <= rate) <= rate. An infinite score (an unreadable item) gets 0.
    """
    values, normal = (torch.from_numpy(np.array(x, float)) for x in (scores, calibration))
    return tensor_p_values(values, normal.sort().values).numpy()


def tensor_p_values(scores: Tensor, ascending: Tensor) -> Tensor:
    """Compute `p_values` from sorted calibration scores, in operators that ONNX has."""
    if torch.compiler.is_compiling():  # ONNX has no binary search
        lower = (ascending < scores[:, None]).sum(1)
    else:
        lower = torch.searchsorted(ascending, scores)
    at_least = len(ascending) - lower
    return torch.where(scores.isfinite(), (1 + at_least).double() / (1 + len(ascending)), 0.0)


def items_needed(rate: float) -> int:
    """Return the fewest calibration items with which a p-value can reach `rate`."""
    if not 0 < rate < 1:
        raise NadsError(f"A rate lies between 0 and 1, such as 0.05 for 5%, but got {rate}.")
    return math.ceil(1 / rate - _ROUNDING) - 1


def rank(count: int, rate: float) -> int:
    """Return the rank, from the top, of the calibration score that is the threshold for `rate`."""
    return math.floor(rate * (count + 1) + _ROUNDING)


def threshold(calibration: ArrayLike, rate: float) -> float:
    """Return the score above which an item has a p-value of at most `rate`."""
    normal = np.sort(calibration)
    if len(normal) < items_needed(rate):
        raise too_few(rate, len(normal))
    return float(normal[-rank(len(normal), rate)])


def too_few(rate: float, count: int, lowest: float | None = None) -> NadsError:
    lowest = lowest or math.ceil(1000 / (count + 1)) / 1000
    return NadsError(
        f"A false-alarm rate of {rate:g} needs at least {items_needed(rate)} calibration items, "
        f"and there are {count}, with near duplicates counted once. Ask for {lowest:g} or more, or "
        "calibrate on more normal items with `nads calibrate`."
    )


def levels(points: int) -> np.ndarray:
    """Return the p-value of a score just above each of `points` ascending calibration scores."""
    return np.arange(points, 0, -1) / (points + 1)


def smoothed(
    scores: np.ndarray,
    groups: np.ndarray,
    points: int,
    lowest: float,
    suspects: float = 0.0,
    assumed: Smoothing = _TODAYS,
) -> np.ndarray:
    """Estimate the quantiles of a new normal item's score, to stand in for calibration scores.

    Each group has the weight of one item (Lee, Barber and Willett, 2023), and ranks are
    interpolated (Beran and Hall, 1993), which keeps the rate wherever the scores thin out upwards.
    A `lowest` rate that the groups cannot show comes from Student's predictive law, with the
    Cornish-Fisher term for the scores' skewness.

    `suspects` is the share of the items that were left out for scoring too high. If those were
    good, similar items are false alarms too, so they take a part of any rate. Where the rest of
    the rate is less than one item's share, the quantiles run on from the highest score to a fence.
    """
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, count, p = np.argsort(-scores), len(sizes), levels(max(assumed.points, points))
    scores, weights = scores[order], 1 / sizes[group[order]]
    rest = np.maximum((p - suspects) / (1 - suspects), p * (1 - assumed.suspects_room))
    low, high = np.quantile(scores, [0.25, 0.75])
    fence = max(scores[0], high + bool(suspects) * assumed.suspects_fence * (high - low))
    ranks = np.r_[0, 1 + weights.cumsum() - weights]
    quantiles = np.interp(rest, ranks / (count + 1), np.r_[fence, scores])
    if lowest * (count + 1) >= 1 - _ROUNDING:
        return quantiles
    from scipy.special import ndtri, stdtrit

    mean, freedom = np.average(scores, weights=weights), count - 1 + assumed.prior_items
    squares = (
        weights @ np.square(scores - mean)
        + assumed.prior_items * (assumed.prior_spread * mean) ** 2
    )
    spread = math.sqrt(max(1e-6, squares) / freedom * (1 + 1 / count))
    deviations = assumed.skewness / 6 * (ndtri(p) ** 2 - 1) - stdtrit(freedom, p)
    beyond = np.maximum(quantiles, mean + spread * deviations)
    return np.where(p * (count + 1) < 1, beyond, quantiles)


def expected_range(count: int, rate: float) -> tuple[float, float]:
    """Return the 90% interval of the true false-alarm rate, given `count` calibration items."""
    from scipy.special import betaincinv

    low, high = betaincinv(rate * (count + 1), (1 - rate) * (count + 1), [0.05, 0.95])
    return float(low), float(high)


def above_rounding(calibration: ArrayLike) -> np.ndarray:
    """Raise the scores slightly, so that a repeat of an item ties with it despite rounding."""
    scores = np.array(calibration)
    low, high = np.quantile(scores, [0.1, 0.9]) if len(scores) else (0, 0)
    return scores + 1e-4 * np.abs(scores) + 7e-4 * min(1.0, high - low or 1.0)


def discoveries(p: np.ndarray, rate: float) -> np.ndarray:
    """Flag items so that at most the share `rate` of the flags is false (Benjamini-Hochberg).

    Unreadable items are flagged, but do not loosen the test for the others.
    """
    items_needed(rate)
    from scipy.stats import false_discovery_control  # takes a second, which scoring does without

    flags = p == 0
    if not flags.all():
        flags[p > 0] = false_discovery_control(p[p > 0]) <= rate * (1 + _ROUNDING)
    return flags
