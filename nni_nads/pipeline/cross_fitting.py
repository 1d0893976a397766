"""A member that learns from all good photos, and its map of each as if it had never seen that one.

So every photo both trains and calibrates. A memory bank simply forgets the photo's group. Any other
density is fitted again, each time without one fold of the groups.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..densities.centred import MemoryBank
from ..detection.member import Member
from ..detection.spec import MemberSpec
from ..extractors.tiling import Tile
from .cache import UNRELATED, Entry, FeatureCache
from .fitting import Maps, Mask, draw_to_keep, maps_of

_FOLDS, _REGIONS = 10, 4


def cross_fitted(
    cache: FeatureCache,
    spec: MemberSpec,
    strata: list[list[int]],
    mask: Mask,
    entries: Sequence[Entry],
    seed: int,
) -> tuple[Member, Maps]:
    """The member, and its maps of `entries`."""
    plan, drawn = cache.plan, draw_to_keep(cache, spec, strata, seed, mask)
    member = drawn.member(spec)
    groups = list(dict.fromkeys(plan.group(item) for own in strata for item in own))
    if len(groups) == 1:
        return member, _by_regions(cache, member, strata, entries, seed)
    if member.density.can_forget:
        return member, maps_of(cache, entries, [member])[0]
    fold_of = {group: k % _FOLDS for k, group in enumerate(groups)}
    folds = [fold_of.get(plan.group(entry.items[0]), UNRELATED) for entry in entries]
    of_patches = torch.tensor([fold_of[group] for group in drawn.sample.groups.tolist()])
    maps: dict[Entry, Tensor] = {}
    for fold in set(folds):
        unaware = drawn.of_rows(of_patches != fold).member(spec)
        own = [entry for entry, its in zip(entries, folds, strict=True) if its == fold]
        maps |= zip(own, maps_of(cache, own, [unaware])[0], strict=True)
    return member, [maps[entry] for entry in entries]


def _by_regions(
    cache: FeatureCache, final: Member, strata: list[list[int]], entries: Sequence[Entry], seed: int
) -> Maps:
    """Of one photo and its near duplicates, the folds are squares of a board laid over it."""

    def board(height: int, width: int) -> Tensor:
        rows, columns = (torch.arange(n) * min(n, _REGIONS) // n for n in (height, width))
        return (2 * rows[:, None] + columns) % _REGIONS

    def outside(fold: int, item: int, tile: Tile) -> Tensor:
        _, rows, columns = tile
        return board(rows.whole, columns.whole)[rows.positions, columns.positions] != fold

    members = []
    for fold in range(_REGIONS):
        drawn = draw_to_keep(cache, final.spec, strata, seed, partial(outside, fold))
        members.append(drawn.member(final.spec))
        if isinstance(final.density, MemoryBank):  # a mere unit, which the folds must share with it
            members[-1].density.scaling = final.density.scaling
    stacks = [
        torch.cat(maps)
        for maps in zip(*maps_of(cache, entries, members, forget=False), strict=True)
    ]
    return [stack.gather(0, board(*stack.shape[1:])[None]) for stack in stacks]
