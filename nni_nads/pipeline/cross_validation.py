"""With too few photos to hold any out: their maps under densities that never saw them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..densities.centred import MemoryBank
from ..detection.member import Member
from ..extractors.tiling import Tile
from ..progress import Progress, Watcher
from .cache import FeatureCache
from .fitting import Maps, Mask, fit_member, maps_of

_FOLDS = 4


def cross_validated_maps(
    cache: FeatureCache, members: Sequence[Member], watch: Watcher
) -> list[Maps]:
    """Each member's map of each photo, under a density that saw neither it nor its group."""
    plan, maps = cache.plan, []
    items = plan.references(member.spec.scale for member in members)
    groups = list(dict.fromkeys(map(plan.group, items)))
    fold_of = {item: groups.index(plan.group(item)) % _FOLDS for item in items}
    for done, member in enumerate(members, 1):
        refit = partial(_refitted, cache, member, cache.run.seed("folds", done))
        if len(groups) == 1:
            maps.append(_by_regions(cache, items, refit))
        else:
            by_item: dict[int, Tensor] = {}
            for fold in sorted(set(fold_of.values())):
                held = [item for item in items if fold_of[item] == fold]
                unaware = refit([item for item in items if item not in held])
                by_item.update(
                    zip(held, *maps_of(cache, cache.entries(held), [unaware]), strict=True)
                )
            maps.append([by_item[item] for item in items])
        watch(Progress("cross-validate", done, len(members)))
    return maps


def _refitted(
    cache: FeatureCache, final: Member, seed: int, items: list[int], mask: Mask | None = None
) -> Member:
    member = fit_member(cache, final.spec, items, seed, mask)
    if isinstance(final.density, MemoryBank):  # a mere unit, which the folds must share with it
        member.density.scaling = final.density.scaling.cpu()
    return member


def _by_regions(cache: FeatureCache, items: list[int], refit: Callable[..., Member]) -> Maps:
    """Of one photo and its near duplicates, the folds are squares of a board laid over it."""

    def board(height: int, width: int) -> Tensor:
        rows, columns = (torch.arange(n) * min(n, _FOLDS) // n for n in (height, width))
        return (2 * rows[:, None] + columns) % _FOLDS

    def outside(fold: int, tile: Tile) -> Tensor:
        _, rows, columns = tile
        return board(rows.whole, columns.whole)[rows.positions, columns.positions] != fold

    members = [refit(items, partial(outside, fold)) for fold in range(_FOLDS)]
    by_fold = maps_of(cache, cache.entries(items), members, forget=False)
    stacks = [torch.cat(maps) for maps in zip(*by_fold, strict=True)]
    return [stack.gather(0, board(*stack.shape[1:])[None]) for stack in stacks]
