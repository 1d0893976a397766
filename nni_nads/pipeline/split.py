"""Training, validation and calibration items. A group of near duplicates stays on one side."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..detection.conformal import items_needed
from ..errors import NadsError

MIN_TRAINING, MIN_VALIDATION, MAX_HELD_OUT = 10, 8, 2000
MIN_GROUPS_TO_SEARCH = 6
_CALIBRATION_SHARE = 0.15
_MAX_CALIBRATION_SHARE = 0.4  # where the groups are too few for the rate

Groups = list[list[int]]


class Split(NamedTuple):
    training: list[int]
    validation: list[int]
    calibration: list[int]


def fewest_items(rate: float) -> int:
    """For flows, which cannot afford cross-fitting."""
    return items_needed(rate) + MIN_VALIDATION + MIN_TRAINING


def check_enough(count: int, rate: float) -> None:
    if count < (least := fewest_items(rate)):
        raise NadsError(
            f"A false-alarm rate of {rate:g} needs at least {least} distinct normal items, "
            f"{items_needed(rate)} of them for calibration, and there are {count}. "
            "Add normal items or raise false_alarm_rate."
        )


def split(
    group_of: Mapping[int, int],
    rate: float,
    seed: int,
    affordable: Callable[[list[int]], list[int]] | None = None,
) -> Split:
    """Each part is in random order, with one item of each group before a second of any.

    `affordable` is for tiled photos, and cuts a list of them to what the search can judge by. None
    of those is held out for calibration, since they are cross-fitted.
    """
    by_group, rng = defaultdict(list), np.random.default_rng(seed)
    for item, group in group_of.items():
        by_group[group].append(item)
    groups = [rng.permutation(own).tolist() for own in by_group.values()]
    groups = [groups[k] for k in rng.permutation(len(groups))]
    held = 0 if affordable else _calibration_groups(groups, rate)
    calibration, groups = _in_turn(groups[:held]), groups[held:]
    if affordable is None:
        count = max(min(round(0.1 * len(groups)), MAX_HELD_OUT), _holding(groups, MIN_VALIDATION))
        validation = _in_turn(groups[:count])[:MAX_HELD_OUT]
    elif len(groups) >= MIN_GROUPS_TO_SEARCH:
        # Up to two photos of a group: more would add little, and each costs features at all scales.
        validation = affordable([i for own in groups[: round(0.25 * len(groups))] for i in own[:2]])
    else:
        validation = []
    taken = {group_of[item] for item in validation}
    training = _in_turn([own for own in groups if group_of[own[0]] not in taken])
    if affordable is None and len(training) < MIN_TRAINING:
        raise NadsError(
            f"Keeping the {len(by_group)} subfolders or sets of near duplicates whole leaves "
            f"{len(training)} items for training. Add others, or do without keep_folders."
        )
    return Split(training, validation, calibration)


def _calibration_groups(groups: Groups, rate: float) -> int:
    """How many of the first groups calibrate. Each counts once towards the guarantee."""
    check_enough(sum(map(len, groups)), rate)
    held = max(items_needed(rate), min(round(_CALIBRATION_SHARE * len(groups)), MAX_HELD_OUT))
    last = groups[::-1]
    validation = _holding(last, MIN_VALIDATION)
    spare = len(groups) - validation - _holding(last[validation:], MIN_TRAINING)
    if spare < items_needed(rate):
        held = round(_MAX_CALIBRATION_SHARE * len(groups))
    return max(1, min(held, spare))


def _holding(groups: Groups, items: int) -> int:
    """How many of the first groups it takes to hold so many items."""
    return 1 + int(np.searchsorted(np.cumsum([len(own) for own in groups]), items))


def _in_turn(groups: Groups) -> list[int]:
    """One item of each group, then a second of each: where a budget ends, variety came first."""
    ranked = [(rank, item) for own in groups for rank, item in enumerate(own)]
    return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]
