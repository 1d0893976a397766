"""Before members are fitted: the kinds, the photos that are not good, and where the part lies.

As in SoftPatch, a photo is judged by how the other photos see its patches.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor

from ..densities.base import patches_of
from ..detection.background import Background, find_background
from ..detection.conformal import items_needed
from ..detection.kinds import Kinds, find_kinds
from ..detection.pooling import HOTTEST, moments_of, peak, pooled
from ..detection.screening import Fence, are_blank, are_far
from ..detection.spec import MemberSpec
from ..extractors.colour import COLOUR
from ..extractors.frame import FIGURES, FRAME
from ..extractors.tiling import Tile
from ..flow.features import spread_of
from ..progress import Progress, Watcher
from .cache import FeatureCache
from .fitting import Maps, draw, maps_of

_MAX_CLUSTERED = 2000
_MIN_KIND, _MIN_KIND_SHARE = 5, 0.06  # groups; fewer may be defects that resemble each other
_MIN_GROUPS = 8
_BANKS = 3  # of different groups each, so that two bad photos cannot hide each other
_WITNESSES = 2  # other groups that must show the same, for it to be a rare variant
_HOT, _NEAR = 8, 0.08  # patches that are looked for in the others; within this share of the side
_ALIKE = 0.25  # a witness's squared distance, as a share of that of ordinary photos
# Defects that resemble each other score only fairly high, as about a seventh of good photos do.
_DOUBTFUL, _DOUBTED_SHARE = Fence(0.35, -1.0), 0.1  # of such a photo's patches


class Places(BaseModel):
    grid: tuple[int, int]
    indices: list[int]


class Screening(BaseModel):
    kinds: dict[int, int] = {}  # by item; any other is of the first kind
    suspects: list[int] = []  # the worst first
    odd_all_over: list[int] = []  # suspects, as by glare, that hide no defect and so still train
    variants: list[int] = []  # rare, and like one another
    doubted: dict[int, Places] = {}  # the oddest patches of photos that otherwise count as good
    background: Background | None = None

    def sound(self, item: int, tile: Tile) -> Tensor:
        """Which positions of a photo's tile a density may learn from."""
        _, rows, columns = tile
        if (places := self.doubted.get(item)) is None:
            return torch.ones(tile.size)
        mask = torch.ones(places.grid)
        mask.view(-1)[places.indices] = 0
        whole = F.adaptive_avg_pool2d(mask[None], (rows.whole, columns.whole))[0] == 1
        return whole[rows.positions, columns.positions]

    @property
    def spoilt(self) -> list[int]:
        """The suspects that do not train either."""
        return [item for item in self.suspects if item not in self.odd_all_over]

    def by_kind(self, items: Sequence[int]) -> list[list[int]]:
        kinds = [self.kinds.get(item, 0) for item in items]
        return [list(compress(items, np.equal(kinds, kind))) for kind in sorted(set(kinds))]

    def strata(self, items: Sequence[int]) -> list[list[int]]:
        """Those of `items` that are good, in the sets that each get a full share of a density."""
        apart, rare = {*self.spoilt, *self.variants}, [k for k in items if k in self.variants]
        return self.by_kind([k for k in items if k not in apart]) + [rare] * bool(rare)


@torch.no_grad()
def screen(cache: FeatureCache, members: Sequence[MemberSpec], watch: Watcher) -> Screening:
    plan = cache.plan
    items = plan.references(member.scale for member in members)
    kinds = _kinds(cache, members[0], items)
    found = Screening(
        kinds={item: kind for item, kind in zip(items, kinds.tolist(), strict=True) if kind}
    )
    if plan.calibration or len(set(map(plan.group, items))) < _MIN_GROUPS:
        return found  # held-out items are screened as they calibrate
    rich = [member for member in members if member.extractor != COLOUR] or members
    inputs = list(dict.fromkeys((member.scale, member.extractor) for member in rich))
    specs = [
        MemberSpec(scale=scale, extractor=name, density="memory-bank") for scale, name in inputs
    ]
    distances = []
    for done, spec in enumerate(specs, 1):
        distances.append(_as_others_see(cache, spec, items, found))
        watch(Progress("screen", done, len(specs)))
    maps = list(map(_standardised, distances))
    scales = [spec.scale for spec in specs]
    scores = torch.cat([peak(own, scales, HOTTEST) for own in zip(*maps, strict=True)]).numpy()
    is_far, is_blank = are_far(scores, kinds.numpy()), np.zeros(len(items), bool)
    if FRAME in plan.input.extractors:
        figures = _described(cache, members[0].scale, FRAME, items).T.numpy()
        is_blank = are_blank(dict(zip(FIGURES, figures, strict=True)), len(items), plan.input)
    far = [k for k in np.argsort(-scores) if is_far[k] or is_blank[k]]
    candidates = [k for k in far if not is_blank[k]]
    shared = _shared(
        cache, specs[0], [items[k] for k in candidates], [maps[0][k] for k in candidates], items
    )
    found.variants = [items[k] for k in far if items[k] in shared or items[k] in plan.trusted]
    found.suspects = [items[k] for k in far if items[k] not in found.variants]
    backgrounds = np.array([float(own.quantile(0.25)) for own in maps[0]])
    is_all_over = are_far(backgrounds, kinds.numpy()) & ~is_blank
    found.odd_all_over = [items[k] for k in far if is_all_over[k] and items[k] in found.suspects]
    for k in np.flatnonzero(are_far(scores, kinds.numpy(), _DOUBTFUL)):
        if k not in far and items[k] not in plan.trusted:
            found.doubted[items[k]] = _oddest([own[k] for own in maps])
    if plan.input.reading.region is None:  # else the user has said where to look
        of_item = dict(zip(items, distances[0], strict=True))
        found.background = find_background([[of_item[k] for k in s] for s in found.strata(items)])
    return found


def fitted_kinds(
    cache: FeatureCache, first: MemberSpec, items: Sequence[int], found: Screening
) -> Kinds:
    items = [item for item in items if item not in found.suspects][:_MAX_CLUSTERED]
    embeddings = _described(cache, first.scale, first.extractor, items)
    kinds = torch.tensor([found.kinds.get(item, 0) for item in items])
    return Kinds.fit(embeddings, kinds.unique(return_inverse=True)[1], _scaling(cache, embeddings))


def _kinds(cache: FeatureCache, first: MemberSpec, items: list[int]) -> Tensor:
    """Of each item. Where items are held out, each kind must have enough of those too."""
    plan = cache.plan
    embeddings = _described(cache, first.scale, first.extractor, items + plan.calibration)
    points = embeddings * _scaling(cache, embeddings[: min(len(items), _MAX_CLUSTERED)])
    rows = list({plan.group(item): row for row, item in enumerate(items)}.values())
    distinct = points[rows[:_MAX_CLUSTERED]].unique(dim=0)
    labels = find_kinds(distinct, max(_MIN_KIND, round(_MIN_KIND_SHARE * len(distinct))))
    kinds = Kinds.fit(distinct, labels, torch.ones(points.shape[1]))(points)[0]
    held = {
        plan.group(i): kind
        for i, kind in zip(plan.calibration, kinds[len(items) :].tolist(), strict=True)
    }
    counts = np.bincount(list(held.values()), minlength=int(labels.max()) + 1) if held else None
    if counts is not None and counts.min() < items_needed(cache.run.settings.false_alarm_rate):
        kinds.zero_()
    return kinds[: len(items)]


def _described(cache: FeatureCache, scale: int, name: str, items: Sequence[int]) -> Tensor:
    """The items' embeddings under an extractor."""
    extractor, rows = cache.plan.input.extractors[name], []
    for entry in cache.entries(items):
        tiles = [extractor.embed(own.grids[name]) for own in cache.features(entry, {scale: [name]})]
        rows.append(torch.stack(tiles).mean(0).cpu())
    return torch.cat(rows)


def _scaling(cache: FeatureCache, embeddings: Tensor) -> Tensor:
    """The columns of rows have units of their own."""
    are_rows = len(cache.plan.input.shape) == 1
    return 1 / spread_of(embeddings) if are_rows else torch.ones(embeddings.shape[1])


def _as_others_see(
    cache: FeatureCache, spec: MemberSpec, items: list[int], found: Screening
) -> Maps:
    """Maps under several memory banks: at each patch, the middle one's verdict.

    They are random, since a bank chosen by coverage would be sure to hold the defects.
    """
    plan, count = cache.plan, cache.plan.budget.memory_bank
    seed = cache.run.seed("screen", spec.scale, spec.extractor)
    drawn = draw(cache, spec, found.strata(items), seed, count, capacity=2 * count)
    bank_of = torch.tensor([0] * (1 + max(map(plan.group, items))))
    for k, group in enumerate(dict.fromkeys(map(plan.group, items))):
        bank_of[group] = k % _BANKS
    banks = [drawn.of_rows(bank_of[drawn.sample.groups] == k).member(spec) for k in range(_BANKS)]
    by_bank = maps_of(cache, cache.entries(items), banks)
    return [torch.stack(own).median(0).values for own in zip(*by_bank, strict=True)]


def _standardised(maps: Maps) -> Maps:
    moments = moments_of(maps, "peak")
    return [pooled(own, "peak", moments) for own in maps]


def _oddest(maps: Maps) -> Places:
    """Of one photo, on the finest of its maps' grids."""
    height, width = max(own.shape[1:] for own in maps)
    heat = torch.cat([F.interpolate(own[None], (height, width)) for own in maps]).mean(0).flatten()
    hottest = heat.topk(round(_DOUBTED_SHARE * len(heat))).indices
    return Places(grid=(height, width), indices=hottest.tolist())


def _shared(
    cache: FeatureCache, spec: MemberSpec, far: list[int], maps: Maps, items: list[int]
) -> set[int]:
    """Those of the `far` photos whose odd patches other groups show too, at the same place."""
    if len(far) <= _WITNESSES:
        return set()
    rest = [item for item in items if item not in far][:_MIN_GROUPS]
    photos = {item: _patches(cache, spec, item) for item in far + rest}
    shared = set()
    for item, heat in zip(far, maps, strict=True):
        patches, places = photos[item]
        grid = places.new_tensor(heat.shape[1:])
        hot = heat[0][tuple((places * grid).long().T)].topk(min(_HOT, len(patches))).indices
        distances = {}
        for other, (theirs, their_places) in photos.items():
            if cache.plan.group(other) != cache.plan.group(item):
                is_near = torch.cdist(places[hot], their_places) <= max(
                    _NEAR, 2 / float(grid.min())
                )
                gaps = torch.cdist(patches[hot], theirs).square().masked_fill(~is_near, torch.inf)
                distances[other] = float(gaps.amin(1).mean())
        unrelated = float(np.median([distances[own] for own in rest if own in distances]))
        witnesses = {
            cache.plan.group(own) for own in far if distances.get(own, np.inf) < _ALIKE * unrelated
        }
        if len(witnesses) >= _WITNESSES:
            shared.add(item)
    return shared


def _patches(cache: FeatureCache, spec: MemberSpec, item: int) -> tuple[Tensor, Tensor]:
    """A photo's patches, and their places on it from 0 to 1."""
    patches, places = [], []
    for tile, grids in cache.features(cache.entries([item])[0], {spec.scale: [spec.extractor]}):
        grid, spans = grids[spec.extractor].cpu(), tile[1:]
        grid = F.interpolate(grid, [span.length for span in spans])
        patches.append(patches_of(grid)[0])
        axes = [(span.start + 0.5 + torch.arange(span.length)) / span.whole for span in spans]
        places.append(torch.cartesian_prod(*axes))
    return torch.cat(patches), torch.cat(places)
