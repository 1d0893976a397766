"""Screening the good photos: their kinds, those that are not good, and the plain background.

As in SoftPatch, a photo is judged by how the other photos see its patches.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.progress import Progress, Watcher
from ..densities.base import patches_of
from ..extractors.colour import COLOUR
from ..extractors.frame import FIGURES, FRAME
from .background import Background, find_background
from .cache import PhotoCache
from .catalogue import Catalogue, Entry
from .kinds import find_kinds
from .member import MemberSpec
from .plan import PhotoPlan
from .pooling import HOTTEST, PEAK, moments_of, peak, pooled
from .sampling import Strata, anomaly_maps, draw
from .suspects import PHOTO_FENCE, Fence, are_blank
from .tiling import Tile

_MIN_GROUPS = 8
_BANKS = 3  # of different groups each, so that two bad photos cannot hide each other
_WITNESSES = 2  # other groups that must show the same, for it to be a rare variant
_HOT, _NEAR = 8, 0.08  # patches that are looked for in the others; within this share of the side
_ALIKE = 0.25  # a witness's squared distance, as a share of that of ordinary photos
# Defects that resemble each other score only fairly high, as about a seventh of good photos do.
_DOUBTFUL, _DOUBTED_SHARE = Fence(0.35, -1.0), 0.1  # of such a photo's patches


@dataclass
class Screening:
    """The kinds of the good photos, the suspects among them, and their plain background."""

    kinds: dict[Entry, int]
    embeddings: dict[Entry, Tensor]
    suspects: list[Entry] = field(default_factory=list)  # the worst first
    # Suspects that are odd all over, as by glare. They hide no defect, and so still train.
    odd_all_over: list[Entry] = field(default_factory=list)
    variants: list[Entry] = field(default_factory=list)  # rare, and like one another or trusted
    # Of photos that score fairly high, a mask (h, w) that is 0 on their oddest patches.
    doubted: dict[Entry, Tensor] = field(default_factory=dict)
    background: Background | None = None

    @property
    def spoilt(self) -> list[Entry]:
        """The suspects that the members do not learn from."""
        return [entry for entry in self.suspects if entry not in self.odd_all_over]

    def by_kind(self, without: Collection[Entry]) -> list[list[Entry]]:
        """Return the photos of each kind, but for those in `without`."""
        kinds = defaultdict(list)
        for entry, kind in self.kinds.items():
            if entry not in without:
                kinds[kind].append(entry)
        return [kinds[kind] for kind in sorted(kinds)]

    @property
    def strata(self) -> list[list[Entry]]:
        """The photos to learn from, in sets that each get a full share of a memory bank."""
        return self.by_kind({*self.spoilt, *self.variants}) + [self.variants] * bool(self.variants)

    def sound_patches(self, entry: Entry, tile: Tile) -> Tensor:
        """Return a mask of the positions of a photo's tile that a density may learn from."""
        if entry not in self.doubted:
            return torch.ones(tile.size)
        _, rows, columns = tile
        whole = (
            F.adaptive_avg_pool2d(self.doubted[entry][None], (rows.whole, columns.whole))[0] == 1
        )
        return whole[rows.positions, columns.positions]


def screen(cache: PhotoCache, catalogue: Catalogue, plan: PhotoPlan, watch: Watcher) -> Screening:
    """Find the kinds of product, and the photos that look defective beside the others."""
    entries, first = catalogue.normal, plan.members[0]
    embeddings = _embeddings(cache, first.scale, first.extractor, entries)
    kinds = find_kinds(embeddings, [entry.group for entry in entries]).numpy()
    found = Screening(
        kinds=dict(zip(entries, kinds.tolist(), strict=True)),
        embeddings=dict(zip(entries, embeddings, strict=True)),
    )
    if len({entry.group for entry in entries}) < _MIN_GROUPS:
        return found

    rich = [member for member in plan.members if member.extractor != COLOUR] or plan.members
    banks = list(dict.fromkeys(MemberSpec(scale=m.scale, extractor=m.extractor) for m in rich))
    distances = []
    for done, bank in enumerate(banks, 1):
        distances.append(_as_others_see(cache, bank, entries, found.strata, plan))
        watch(Progress("screen", done, len(banks)))
    by_photo = list(zip(*map(_standardised, distances), strict=True))
    maps = dict(zip(entries, by_photo, strict=True))
    scales = [bank.scale for bank in banks]
    scores = torch.cat([peak(x, scales, HOTTEST) for x in by_photo]).numpy()
    backgrounds = np.array([float(x[0].quantile(0.25)) for x in by_photo])

    def beyond(fence: Fence, values: np.ndarray) -> set[Entry]:
        return set(compress(entries, fence.beyond(values, kinds)))

    blank = set(compress(entries, _are_blank(cache, first.scale, entries)))
    is_far = (beyond(PHOTO_FENCE, scores) | blank).__contains__
    far = list(filter(is_far, (entries[k] for k in np.argsort(-scores))))
    ordinary = [entry for entry in entries if not is_far(entry)]
    shared = _shared(cache, banks[0], {e: maps[e][0] for e in far if e not in blank}, ordinary)
    found.variants = [entry for entry in far if entry in shared or entry.is_trusted]
    found.suspects = [entry for entry in far if entry not in found.variants]
    all_over = beyond(PHOTO_FENCE, backgrounds) - blank
    found.odd_all_over = [entry for entry in found.suspects if entry in all_over]
    # Someone has looked at a marked photo, and its oddest patches are what it was marked for.
    doubted = beyond(_DOUBTFUL, scores) - {*far, *catalogue.marked}
    found.doubted = {e: _without_oddest(maps[e]) for e in doubted if not e.is_trusted}
    if cache.spec.reading.region is None:  # else the user has said where to look
        of_photo = dict(zip(entries, distances[0], strict=True))
        found.background = find_background([[of_photo[e] for e in s] for s in found.strata])
    return found


def _embeddings(cache: PhotoCache, scale: int, name: str, entries: Sequence[Entry]) -> Tensor:
    """Return each photo's embedding under an extractor, which is the mean of its tiles'."""
    extractor, rows = cache.spec.extractors[name], []
    for entry in entries:
        tiles = [extractor.embed(cache.grid(key, name)) for _, key in cache.tiles(entry, scale)]
        rows.append(torch.stack(tiles).mean(0).cpu())
    return torch.cat(rows)


def _are_blank(cache: PhotoCache, scale: int, entries: Sequence[Entry]) -> np.ndarray:
    figures = {}
    if FRAME in cache.spec.extractors:
        columns = _embeddings(cache, scale, FRAME, entries).T.numpy()
        figures = dict(zip(FIGURES, columns, strict=False))
    return are_blank(figures, len(entries), cache.spec)


def _as_others_see(
    cache: PhotoCache, spec: MemberSpec, entries: Sequence[Entry], strata: Strata, plan: PhotoPlan
) -> list[Tensor]:
    """Return each photo's distances from the other photos: the median over three memory banks.

    The banks are random, since one that is chosen by coverage would be sure to hold the defects.
    """
    drawn = draw(cache, spec, strata, plan.seed, plan.bank_size, capacity=2 * plan.bank_size)
    # By the photos' random order, since neighbouring files often share a defect.
    turn = {group: k for k, group in enumerate(dict.fromkeys(entry.group for entry in entries))}
    bank_of = torch.tensor([turn[group] % _BANKS for group in drawn.sample.groups.tolist()])
    banks = [drawn.member(spec, bank_of == k) for k in range(_BANKS)]
    by_bank = anomaly_maps(cache, entries, banks)
    return [torch.stack(maps).median(0).values for maps in zip(*by_bank, strict=True)]


def _standardised(maps: Sequence[Tensor]) -> list[Tensor]:
    moments = moments_of(maps, PEAK)
    return [pooled(x, PEAK, moments) for x in maps]


def _without_oddest(maps: Sequence[Tensor]) -> Tensor:
    """Return a mask that is 0 on a photo's oddest patches, on the finest of its maps' grids."""
    size = max(x.shape[1:] for x in maps)
    heat = torch.cat([F.interpolate(x[None], size) for x in maps]).mean(0).flatten()
    hottest = heat.topk(round(_DOUBTED_SHARE * len(heat))).indices
    return torch.ones_like(heat).index_fill(0, hottest, 0).view(size)


def _shared(
    cache: PhotoCache, spec: MemberSpec, far: Mapping[Entry, Tensor], ordinary: Sequence[Entry]
) -> set[Entry]:
    """Return those of the `far` photos whose hot patches others show too, at the same place."""
    if len(far) <= _WITNESSES:
        return set()
    ordinary = ordinary[:_MIN_GROUPS]
    photos = {entry: _patches(cache, spec, entry) for entry in [*far, *ordinary]}
    shared = set()
    for entry, heat in far.items():
        patches, places = photos[entry]
        grid = places.new_tensor(heat.shape[1:])
        hot = heat[0][tuple((places * grid).long().T)].topk(min(_HOT, len(patches))).indices
        distances, reach = {}, max(_NEAR, 2 / float(grid.min()))
        for other, (theirs, their_places) in photos.items():
            if other.group != entry.group:
                is_near = torch.cdist(places[hot], their_places) <= reach
                gaps = torch.cdist(patches[hot], theirs).square().masked_fill(~is_near, torch.inf)
                distances[other] = float(gaps.amin(1).mean())
        usual = float(np.median([distances[other] for other in ordinary if other in distances]))
        witnesses = {other.group for other in far if distances.get(other, np.inf) < _ALIKE * usual}
        if len(witnesses) >= _WITNESSES:
            shared.add(entry)
    return shared


def _patches(cache: PhotoCache, spec: MemberSpec, entry: Entry) -> tuple[Tensor, Tensor]:
    """Return a photo's patches, and their places on it from 0 to 1."""
    patches, places = [], []
    for tile, grids in cache.features_for(entry, spec):
        patches.append(patches_of(F.interpolate(grids[spec.extractor].cpu(), tile.size))[0])
        axes = [(span.start + 0.5 + torch.arange(span.length)) / span.whole for span in tile[1:]]
        places.append(torch.cartesian_prod(*axes))
    return torch.cat(patches), torch.cat(places)
