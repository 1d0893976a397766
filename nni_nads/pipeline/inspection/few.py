"""With too few photos to hold any out: cross-validation, and a threshold that is an estimate."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from ...detection.conformal import items_needed
from ...detection.patch_density import PatchDensity
from ...detection.spec import Estimate, MemberSpec
from ...progress import Progress, Watcher
from ...views.optics import Tile
from ..plan import Plan
from ..run import Run
from .features import FeatureCache, good
from .judging import Maps, maps_of
from .member import fitted_base
from .sampling import Mask

_FOLDS = 4
_QUANTILES = 999
_PRIOR_SPREAD, _PRIOR_ITEMS = 0.2, 2  # what is assumed of the scores' spread, as a share of them


def cross_validated_maps(
    run: Run,
    cache: FeatureCache,
    members: Sequence[MemberSpec],
    densities: Sequence[PatchDensity],
    items: list[int],
    watch: Watcher,
) -> list[Maps]:
    """Each member's map of each item, under a base density that saw neither it nor its group."""
    groups = list(dict.fromkeys(cache.own.groups[item] for item in items))
    fold_of = {item: groups.index(cache.own.groups[item]) % _FOLDS for item in items}
    maps = []
    for done, (member, final) in enumerate(zip(members, densities, strict=True), 1):
        refit = partial(_refitted, cache, member, final, run.seed("folds", done))
        if len(groups) == 1:
            maps.append(_by_regions(cache, member, items, refit))
        else:
            by_item: dict[int, Tensor] = {}
            for fold in sorted(set(fold_of.values())):
                held = [item for item in items if fold_of[item] == fold]
                base = refit([item for item in items if item not in held])
                (own,) = maps_of(cache, list(map(good, held)), member.scale, member.layer, [base])
                by_item.update(zip(held, own, strict=True))
            maps.append([by_item[item] for item in items])
        watch(Progress("cross-validate", done, len(members)))
    return maps


def _refitted(
    cache: FeatureCache,
    member: MemberSpec,
    final: PatchDensity,
    seed: int,
    items: list[int],
    mask: Mask | None = None,
) -> PatchDensity:
    base = fitted_base(cache, member, items, seed, mask)
    if not final.scaling.ndim:  # a mere unit, which the folds must share with the final density
        base.scaling = final.scaling.cpu()
    return base


def _by_regions(
    cache: FeatureCache, member: MemberSpec, items: list[int], refit: Callable[..., PatchDensity]
) -> Maps:
    """Of one photo and its near duplicates, the folds are squares of a board laid over it."""

    def board(height: int, width: int) -> Tensor:
        rows, columns = (torch.arange(n) * min(n, _FOLDS) // n for n in (height, width))
        return (2 * rows[:, None] + columns) % _FOLDS

    def fitted_without(fold: int) -> PatchDensity:
        def mask(tile: Tile) -> Tensor:
            whole = board(tile.rows.whole, tile.columns.whole)
            return whole[list(tile.rows.seen)][:, list(tile.columns.seen)] != fold

        return refit(items, mask)

    bases = [fitted_without(fold) for fold in range(_FOLDS)]
    by_fold = maps_of(cache, list(map(good, items)), member.scale, member.layer, bases)
    stacks = [torch.cat(maps) for maps in zip(*by_fold, strict=True)]
    return [stack.gather(0, board(*stack.shape[1:])[None]) for stack in stacks]


def estimated(scores: np.ndarray, rate: float) -> np.ndarray:
    """Calibration scores. Too few for `rate` give way to quantiles of a law fitted to them.

    The law is Student's predictive one, so the fewer the scores, the higher the threshold.
    """
    count, mean = len(scores), scores.mean()
    if count >= items_needed(rate):
        return scores
    freedom = count - 1 + _PRIOR_ITEMS
    squares = np.square(scores - mean).sum() + _PRIOR_ITEMS * (_PRIOR_SPREAD * mean) ** 2
    law = scipy.stats.t(freedom, mean, math.sqrt(max(1e-6, squares) / freedom * (1 + 1 / count)))
    points = max(_QUANTILES, items_needed(rate))
    return law.ppf(np.arange(1, points + 1) / (points + 1))


def estimate_of(plan: Plan, references: int, rate: float) -> Estimate | None:
    """None where the rate is guaranteed."""
    assert plan.inspection is not None
    if not plan.calibration:
        photos = "1 good photo is" if references == 1 else f"{references} good photos are"
        cause = (
            f"{photos} too few to set some aside and guarantee {100 * rate:g}% false alarms, so it "
            "comes from cross-validation"
        )
    elif plan.inspection.overlapped:
        cause = "the good photos overlap one another, so those set aside are not really new"
    else:
        return None
    return Estimate(
        items=len(plan.calibration) or references,
        note=f"The threshold is an estimate: {cause}. For a guarantee, run `nads calibrate` on "
        f"{items_needed(rate)} or more new good photos.",
    )
