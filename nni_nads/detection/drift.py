"""Telling a change of camera or light, which touches all of most photos, from defects."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .spec import DetectorSpec

_FEWEST = 8  # items; with fewer, most may be odd by chance
_USUAL, _MOST = 0.9, 0.5
_SPILL = 0.1  # the share of its heat that a glaring defect may add to all of its photo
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
    if len(scores) < _FEWEST:
        return Drift(False, None, None)
    backgrounds = spec.heat_calibration.get("background")
    if backgrounds:
        low, usual, high = np.quantile(backgrounds, [0.02, 0.5, 0.98])
        peaks = heat["hottest"] - np.median(spec.heat_calibration["hottest"])
        is_odd = (heat["background"] > high) & (heat["background"] - usual > _SPILL * peaks)
        if spec.inspection is None:  # to a flow, a blurred or dim image is likelier than any other
            is_odd |= heat["background"] < low
        share = float(is_odd.mean())
        cause = (
            f"Drift: {share:.0%} of the images differ from the good ones all over, and not in a "
            "spot. Check the camera, the focus, the light and the material."
        )
    else:
        is_odd = scores > np.quantile(spec.calibration["default"], _USUAL)
        share = float(is_odd.mean())
        cause = (
            f"Drift: {share:.0%} of the items are unusual. Unless most really are bad, check how "
            "they were recorded."
        )
    # A change that raises no alarms needs no advice.
    detected = share > _MOST and bool(
        np.mean(flags & is_odd) > min(_MOST, 3 * spec.false_alarm_rate)
    )
    return Drift(detected, share, f"{cause} {_RECALIBRATE}" if detected else None)
