"""Three disjoint parts of the normal items: training, validation and calibration."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..detection.conformal import items_needed
from ..errors import NadsError

MIN_TRAINING, MIN_VALIDATION = 10, 8
_VALIDATION_SHARE, _MAX_VALIDATION = 0.1, 2000
_CALIBRATION_SHARE, _MAX_CALIBRATION = 0.15, 2000


def fewest_items(rate: float) -> int:
    return items_needed(rate) + MIN_VALIDATION + MIN_TRAINING


def held_out_sizes(count: int, rate: float) -> tuple[int, int]:
    """How many of `count` items go to validation, and how many to calibration."""
    needed = items_needed(rate)
    if count < (least := fewest_items(rate)):
        raise NadsError(
            f"A false-alarm rate of {rate:g} needs at least {least} distinct normal items, "
            f"{needed} of them for calibration, and there are {count}. "
            "Add normal items or raise false_alarm_rate."
        )
    calibration = max(needed, min(int(_CALIBRATION_SHARE * count), _MAX_CALIBRATION))
    calibration = min(calibration, count - MIN_VALIDATION - MIN_TRAINING)
    validation = int(_VALIDATION_SHARE * (count - calibration))
    return max(MIN_VALIDATION, min(validation, _MAX_VALIDATION)), calibration


def split(
    items: Sequence[int], groups: Sequence[object], rate: float, seed: int
) -> tuple[list[int], list[int], list[int]]:
    """Training, validation and calibration items. The items of a group stay together."""
    by_group = defaultdict(list)
    for item, group in zip(items, groups, strict=True):
        by_group[group].append(item)
    rng = np.random.default_rng(seed)
    bundles = list(by_group.values())
    bundles = [bundles[i] for i in rng.permutation(len(bundles))]

    def take(wanted: int) -> list[int]:
        taken: list[int] = []
        while bundles and len(taken) < wanted:
            taken += bundles.pop()
        return rng.permutation(taken).astype(int).tolist()

    validation, calibration = map(take, held_out_sizes(len(items), rate))
    training = take(len(items))
    if len(training) < MIN_TRAINING:
        raise NadsError(
            f"Keeping the {len(by_group)} subfolders whole leaves {len(training)} items for "
            "training. Add subfolders, or do without keep_folders."
        )
    return training, validation, calibration
