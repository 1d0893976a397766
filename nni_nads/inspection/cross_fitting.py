"""Cross-fitting: a member learns from all good photos, and scores each as if it had not seen it.

So every photo both trains and calibrates. A memory bank simply forgets the photo's group. Any other
density is fitted again, each time without one fold of the groups.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..densities.centred import CentredDensity, MemoryBank
from .cache import PhotoCache
from .catalogue import Entry
from .member import Member, MemberSpec
from .sampling import Drawn, PatchMask, anomaly_maps
from .tiling import Tile

Draw = Callable[[PatchMask], Drawn]  # gives a sample of the patches that a mask allows

_FOLDS, _REGIONS = 10, 4


def cross_fitted(
    cache: PhotoCache,
    spec: MemberSpec,
    draw: Draw,
    mask: PatchMask,
    entries: Sequence[Entry],
    known: Sequence[Entry],
) -> tuple[Member, list[Tensor]]:
    """Return the member, which remembers the `known` defects, and its map of each of `entries`."""
    drawn = draw(mask)
    member = drawn.member(spec)
    member.rejected = _rejected(cache, member, known)
    groups = drawn.sample.groups.unique()
    if len(groups) == 1:
        return member, _by_regions(cache, member, draw, entries)
    if member.density.can_forget:
        return member, anomaly_maps(cache, entries, [member])[0]
    fold_of = {group: k % _FOLDS for k, group in enumerate(groups.tolist())}
    of_patches = torch.searchsorted(groups, drawn.sample.groups) % _FOLDS
    by_fold = defaultdict(list)
    for entry in entries:
        by_fold[fold_of.get(entry.group, _FOLDS)].append(entry)  # the last holds no patch
    maps: dict[Entry, Tensor] = {}
    for fold, held_out in by_fold.items():
        unaware = drawn.member(spec, of_patches != fold)
        unaware.rejected = member.rejected
        maps |= zip(held_out, anomaly_maps(cache, held_out, [unaware])[0], strict=True)
    return member, [maps[entry] for entry in entries]


def _rejected(cache: PhotoCache, member: Member, known: Sequence[Entry]) -> Tensor | None:
    """Return the oddest patches of each known defect, if this member can use them."""
    # Colours are too few numbers to tell a defect by, and a user's density has no known zero.
    is_rich = cache.spec.extractors[member.spec.extractor].uses_backbone
    if not (known and is_rich and isinstance(member.density, CentredDensity)):
        return None
    photos = (cache.features_for(entry, member.spec) for entry in known)
    return torch.stack(list(map(member.defect_patches, photos))).half()


def _by_regions(
    cache: PhotoCache, final: Member, draw: Draw, entries: Sequence[Entry]
) -> list[Tensor]:
    """Cross-fit the photos of a single part, with regions of the photo as the folds."""

    def board(height: int, width: int) -> Tensor:
        rows, columns = (torch.arange(n) * min(n, _REGIONS) // n for n in (height, width))
        return (2 * rows[:, None] + columns) % _REGIONS

    def outside(fold: int, entry: Entry, tile: Tile) -> Tensor:
        _, rows, columns = tile
        return board(rows.whole, columns.whole)[rows.positions, columns.positions] != fold

    members = [draw(partial(outside, fold)).member(final.spec) for fold in range(_REGIONS)]
    for member in members:
        member.rejected = final.rejected
        if isinstance(final.density, MemoryBank):  # a mere unit, which the folds must share with it
            member.density.scaling = final.density.scaling
    by_member = anomaly_maps(cache, entries, members, forget=False)
    stacks = [torch.cat(maps) for maps in zip(*by_member, strict=True)]
    return [stack.gather(0, board(*stack.shape[1:])[None]) for stack in stacks]
