"""Drift: telling a change of camera or light, which alters whole photos, from defects."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..extractors.frame import EDGES
from . import frames

_FEWEST = 8  # items; with fewer, most may be odd by chance
_COMMON, _MOST = 0.9, 0.5
# The least share by which each figure must change, however steady it was on the good photos.
_LEAST = {"background": 0.0, "grain": 0.2} | dict.fromkeys(EDGES, 0.05)
_SPILL = 0.1  # the share of its heat that a very hot defect may add to all of its image
_RECALIBRATE = (
    "If the change is meant, run `nads calibrate` on good items taken since; `nads update` or a "
    "new fit wins back more."
)
_OF_THE_CAMERA = {
    frames.BLACK: "are black. Check the light, the lens cap and the trigger.",
    frames.BLOWN_OUT: "are blown out. Check the exposure.",
    frames.EMPTY: "are empty. Check the trigger and the focus.",
    frames.SWAPPED: "have red and blue swapped. OpenCV gives BGR: convert it to RGB.",
    frames.DARKER: f"are darker than any good one. Check the light. {_RECALIBRATE}",
    frames.BRIGHTER: f"are brighter than any good one. Check the light. {_RECALIBRATE}",
}


class Drift(NamedTuple):
    """Whether a batch of items has drifted from the good ones, and what to do about it."""

    detected: bool
    share: float | None  # of the items whose background is unusual; None if there are too few
    advice: str | None


def drift_test(
    good: Mapping[str, Sequence[float]], normal_scores: np.ndarray, is_photo: bool
) -> Callable[[float, Mapping[str, float]], bool]:
    """Return a test of whether an item's score and figures differ all over from the `good` ones.

    A large defect warms all of a photo too, so its light or its grain must have changed as well.
    Each counts as changed at twice as far from the middle as good photos get.
    """
    if not (backgrounds := good.get("background")):
        limit = np.quantile(normal_scores, _COMMON)
        return lambda score, figures: bool(score > limit)
    if is_photo and good.keys() >= _LEAST.keys():
        low, high = np.quantile([good[k] for k in _LEAST], [0.02, 0.98], axis=1)
        middle, reach = (high + low) / 2, np.maximum(high - low, high * [*_LEAST.values()])

        def of_photo(score: float, figures: Mapping[str, float]) -> bool:
            is_warm, *others = abs([figures[k] for k in _LEAST] - middle) > reach
            return bool(is_warm and any(others))

        return of_photo
    low, median, high = np.quantile(backgrounds, [0.02, 0.5, 0.98])
    if is_photo:  # only to a flow is a blurred or dim image likelier than any other
        low = -np.inf
    hottest = np.median(good["hottest"])

    def test(score: float, figures: Mapping[str, float]) -> bool:
        background, spill = figures["background"], _SPILL * (figures["hottest"] - hottest)
        return bool((background > high and background - median > spill) or background < low)

    return test


@dataclass
class DriftCount:
    """Counts the items that differ all over from the good ones, and reports drift if most do."""

    rate: float  # of false alarms
    has_background: bool  # whether the detector has heat to tell a change from a defect by
    items: int = 0  # readable ones
    drifted: int = 0
    drifted_alarms: int = 0
    causes: Counter[str] = field(default_factory=Counter)

    def add(self, is_drifted: bool, is_alarm: bool, cause: str | None) -> None:
        self.items += 1
        self.drifted += is_drifted
        self.drifted_alarms += is_drifted and is_alarm
        self.causes.update(filter(None, [cause]))

    @property
    def drift(self) -> Drift:
        for cause, remedy in _OF_THE_CAMERA.items():
            if self.causes[cause] > max(1, _MOST * self.items):
                share = self.causes[cause] / self.items
                advice = (
                    f"This is the camera, and not the parts: {share:.0%} of the images {remedy}"
                )
                return Drift(True, share, advice)
        if self.items < _FEWEST:
            return Drift(False, None, None)
        share, alarms = self.drifted / self.items, self.drifted_alarms / self.items
        # A change that raises no alarms needs no advice.
        if share <= _MOST or alarms <= min(_MOST, 3 * self.rate):
            return Drift(False, share, None)
        if self.has_background:
            cause = (
                f"Drift: {share:.0%} of the images differ from the good ones all over, and not in "
                "a spot. Check the camera, the focus, the light and the material, and that the "
                "files have the good ones' bit depth and are grey or colour as those were."
            )
        else:
            cause = (
                f"Drift: {share:.0%} of the items are unusual. Unless most really are bad, check "
                "how they were recorded."
            )
        return Drift(True, share, f"{cause} {_RECALIBRATE}")
