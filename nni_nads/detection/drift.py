"""Telling a change of camera or light, which touches all of most photos, from defects."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .spec import DetectorSpec

_FEWEST = 8  # items; with fewer, most may be odd by chance
_COMMON, _MOST = 0.9, 0.5
_SPILL = 0.1  # the share of its heat that a very hot defect may add to all of its photo
_RECALIBRATE = (
    "If the change is meant, run `nads calibrate` on good items taken since; `nads update` or a "
    "new fit wins back more."
)


class Drift(NamedTuple):
    detected: bool
    share: float | None  # of the items whose background is unusual; None if there are too few
    advice: str | None


def drift_of(
    spec: DetectorSpec, scores: np.ndarray, flags: np.ndarray, heat: Mapping[str, np.ndarray]
) -> Drift:
    """Given the readable items' `default` scores, verdicts and heat figures."""
    is_odd = is_drifted(spec)(scores, heat) if len(scores) else flags
    return drift_among(spec, len(scores), int(is_odd.sum()), int((flags & is_odd).sum()))


def is_drifted(spec: DetectorSpec) -> Callable[[Any, Mapping[str, Any]], Any]:
    """The test of an item's `default` score and heat figures, or of arrays of those."""
    if not (backgrounds := spec.heat_calibration.get("background")):
        limit = np.quantile(spec.calibration["default"], _COMMON)
        return lambda score, heat: score > limit
    low, median, high = np.quantile(backgrounds, [0.02, 0.5, 0.98])
    if spec.input.tiling:  # only to a flow is a blurred or dim image likelier than any other
        low = -np.inf
    hottest = np.median(spec.heat_calibration["hottest"])

    def test(score: Any, heat: Mapping[str, Any]) -> Any:
        background, spill = heat["background"], _SPILL * (heat["hottest"] - hottest)
        return (background > high) & (background - median > spill) | (background < low)

    return test


def drift_among(spec: DetectorSpec, items: int, drifted: int, drifted_alarms: int) -> Drift:
    if items < _FEWEST:
        return Drift(False, None, None)
    share = drifted / items
    # A change that raises no alarms needs no advice.
    if share <= _MOST or drifted_alarms / items <= min(_MOST, 3 * spec.false_alarm_rate):
        return Drift(False, share, None)
    if spec.heat_calibration.get("background"):
        cause = (
            f"Drift: {share:.0%} of the images differ from the good ones all over, and not in a "
            "spot. Check the camera, the focus, the light and the material, and that the files "
            "have the good ones' bit depth and are grey or colour as those were."
        )
    else:
        cause = (
            f"Drift: {share:.0%} of the items are unusual. Unless most really are bad, check how "
            "they were recorded."
        )
    return Drift(True, share, f"{cause} {_RECALIBRATE}")
