"""Telling the few bad items in a "good" folder from the rest."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..extractors.extraction import InputSpec
from .frames import blank, white_of

log = logging.getLogger(__name__)


class Fence(NamedTuple):
    """A suspect lies beyond both. The second spares a product whose good parts have blemishes."""

    middle: float  # above the upper quartile, in interquartile ranges
    tail: float  # above the ninth decile, in its distances from the median


_OF_PHOTOS = Fence(2.0, 1.5)
_OF_OTHERS = Fence(20.0, 1.5)  # the scores of flows and of rows have far heavier tails
_UNSURE = 20  # items, with which the quartiles are so unsure that it takes twice as far
_FEWEST = 8  # items of a kind; fewer have no quartiles to speak of
_BLANK = 6  # times; see `blank`
_MAX_NAMED = 10


def are_far(scores: np.ndarray, kinds: np.ndarray, fence: Fence = _OF_PHOTOS) -> np.ndarray:
    is_far = np.zeros(len(scores), bool)
    for kind in np.unique(kinds):
        if len(own := scores[kinds == kind]) >= _FEWEST:
            low, median, high = np.quantile(np.unique(own), [0.25, 0.5, 0.75])
            decile = np.quantile(np.unique(own), 0.9, method="lower")
            by_middle = high + fence.middle * (1 + _UNSURE / len(own)) * (high - low)
            is_far[kinds == kind] = own > max(by_middle, decile + fence.tail * (decile - median))
    return is_far


def are_too_high(scores: np.ndarray, kinds: np.ndarray, is_photo: bool) -> np.ndarray:
    """To set a threshold by."""
    return are_far(scores, kinds, _OF_PHOTOS if is_photo else _OF_OTHERS)


def are_blank(figures: Mapping[str, np.ndarray], count: int, spec: InputSpec) -> np.ndarray:
    """Frames that are black, blown out or empty beside most others."""
    if "red" not in figures or count < _FEWEST:
        return np.zeros(count, bool)
    most = {name: np.quantile(own, [0.15, 0.85]) for name, own in figures.items()}
    return np.any(list(blank(figures, most, white_of(spec), _BLANK).values()), axis=0)


def tell_left_out(names: Sequence[str], of: int, what: str) -> None:
    if names:
        log.warning(
            f"Left {len(names)} of the {of:,} good items out of {what}, since they look defective: "
            f"{listed(names)}. If they are good, their like will be flagged: about "
            f"{len(names) / of:.1%} of all good items. To keep them, pass --trust NAME."
        )


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + f" and {more} more" * (more > 0)
