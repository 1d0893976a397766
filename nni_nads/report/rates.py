"""The false-alarm rates that a page offers, the false alarms to expect, and the digits to show."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from ..detection.fitted import FittedDetector

_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
_MAX_DIGITS = 9


class Chance(NamedTuple):
    """The number of false alarms to expect among some normal items."""

    expected: float
    at_most: int  # in 99 of 100 cases


def offered_rates(detector: FittedDetector, *asked: float) -> list[float]:
    """Return the asked rates and the detector's own, and round ones with other thresholds."""
    least, own = detector.thresholds.lowest_rate, {*asked, detector.spec.false_alarm_rate}
    by_threshold = {
        detector.threshold(rate=rate): rate
        for rate in sorted({math.ceil(1000 * least - 1e-9) / 1000, *_RATES}, reverse=True)
        # Tied calibration scores may leave a threshold looser than its rate.
        if least * (1 - 1e-9) <= rate < 1 and by_chance(detector, rate, 1).expected < 1.001 * rate
    }
    for rate in own:
        by_threshold.pop(detector.threshold(rate=rate), None)
    return sorted({*own, *by_threshold.values()})


def by_chance(detector: FittedDetector, rate: float, items: int) -> Chance:
    """Return how many of so many normal `items` the detector should flag at `rate`."""
    count, calibration = sum(detector.thresholds.groups), detector.calibration()
    rank = (calibration >= detector.threshold(rate=rate)).sum()
    rank *= (count + 1) / (len(calibration) + 1)
    law = scipy.stats.betabinom(max(1, items), rank, count + 1 - rank)
    return Chance(float(law.mean()), int(law.ppf(0.99)))


def digits_apart(values: Sequence[float], limits: Sequence[float], fewest: int) -> int:
    """Return enough significant digits that no value above a limit is printed equal to it."""
    ascending = np.sort([*values, math.inf])
    next_above = ascending[np.searchsorted(ascending, limits, side="right")]
    pairs = [(a, b) for a, b in zip(limits, next_above, strict=True) if not math.isclose(a, b)]
    for digits in range(fewest, _MAX_DIGITS):
        if all(f"{limit:.{digits}g}" != f"{value:.{digits}g}" for limit, value in pairs):
            return digits
    return _MAX_DIGITS
