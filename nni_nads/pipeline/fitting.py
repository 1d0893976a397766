"""Fitting members to a random sample of cached patches, and their maps of cached items."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import hardware
from ..data.masks import region_at
from ..densities import Sample, find_density
from ..densities.base import patches_of
from ..densities.centred import CentredDensity
from ..detection.corrections import oddest_patches
from ..detection.likeness import REMEMBERED, to_remember
from ..detection.member import CONTEXTS, Member, cosine_basis
from ..detection.spec import MemberSpec
from ..detection.template import MAX_GRIDS, Folds, Template
from ..extractors.colour import COLOUR
from ..extractors.extraction import Features
from ..extractors.tiling import Tile, stitched
from .cache import Entry, FeatureCache

Maps = list[Tensor]  # one member's: (batch, h, w) for each entry
Mask = Callable[[int, Tile], Tensor]  # which positions of a photo's tile to use
_POOL = 128_000  # patches
_MIN_FOR_TEMPLATE = 6  # photos
_OUTSIDE = 0.05  # the region: all is black there, and needs few patches
_USUALLY_LEFT, _WEIGHTS = 0.01, (0.05, 3.0)  # by a template of the weight 1; the least and most


class Drawn(NamedTuple):
    """A sample of patches, what centred them, and those of known defects; see `Member`."""

    sample: Sample
    trend: Tensor
    template: Template | None
    rejected: Tensor | None = None

    def member(self, spec: MemberSpec) -> Member:
        density = find_density(spec.density).fit(self.sample)
        return Member(spec, density, self.trend, self.template, self.rejected)

    def of_rows(self, is_taken: Tensor) -> "Drawn":
        return self._replace(sample=self.sample.of_rows(is_taken))


def draw(
    cache: FeatureCache,
    spec: MemberSpec,
    strata: Sequence[Sequence[int]],
    seed: int,
    count: int,
    capacity: int,
    mask: Mask | None = None,
) -> Drawn:
    """About `count` patches of each stratum, of which a density may store `capacity`."""
    generator, context = torch.Generator().manual_seed(seed), CONTEXTS[spec.context]
    template = folds_of(cache, spec, strata).template() if context.has_template else None
    parts = []
    for items in strata:
        for entry, tile, grid, is_taken in _tossed(cache, spec, items, count, generator, mask):
            if template is not None:  # what it leaves of a new photo, and not of one that it knows
                grid = grid - template(grid, cache.related(entry))
            which, where = is_taken.flatten(1).nonzero().T
            basis = cosine_basis(grid, tile, context.waves)
            groups = torch.tensor([cache.plan.group(item) for item in entry.items])
            parts.append((patches_of(grid)[which, where], basis[where], groups[which]))
    order = torch.randperm(sum(len(own[0]) for own in parts), generator=generator)
    patches, basis, groups = (torch.cat(column)[order] for column in zip(*parts, strict=True))
    patches.addmm_(basis, trend := _trend(patches, basis), alpha=-1)
    is_private = not spec.scale  # each patch is then a whole item
    return Drawn(Sample.of(patches, groups, capacity * len(strata), is_private), trend, template)


def draw_to_keep(
    cache: FeatureCache,
    spec: MemberSpec,
    strata: Sequence[Sequence[int]],
    seed: int,
    mask: Mask | None = None,
) -> Drawn:
    """For a member of the detector. Its memory bank gets many times its size to choose from."""
    capacity = cache.plan.budget.memory_bank
    count = max(2 * capacity, _POOL // len(strata))
    if cache.run.settings.latency:  # which allows for one bank, so the kinds share it
        capacity //= len(strata)
    drawn = draw(cache, spec, strata, seed, count, capacity, mask)
    return drawn._replace(rejected=_rejected(cache, spec, drawn))


@torch.no_grad()
def _rejected(cache: FeatureCache, spec: MemberSpec, drawn: Drawn) -> Tensor | None:
    """Colours are too few numbers to tell a defect by, and a user's density has no known zero."""
    known = cache.listing()["known"]
    is_rich = spec.scale and cache.plan.input.extractors[spec.extractor].uses_backbone
    if not (known and is_rich and issubclass(find_density(spec.density), CentredDensity)):
        return None
    members, photos = [drawn.member(spec).to(hardware.device())], []
    for entry in known:
        tiles = cache.features(entry, {spec.scale: [spec.extractor]})
        photos.append(to_remember([oddest_patches(members, [own], REMEMBERED)[0] for own in tiles]))
    return torch.stack(photos).half().cpu()


@torch.no_grad()
def maps_of(
    cache: FeatureCache, entries: Sequence[Entry], members: Sequence[Member], forget: bool = True
) -> list[Maps]:
    """Those of members of one scale and extractor. A tile that entries share is scored once."""
    members, spec = [member.to(hardware.device()) for member in members], members[0].spec
    tiles = [cache.tiles(entry, spec.scale) for entry in entries]
    forgotten: dict[tuple[Tile, Any], list[int]] = {}
    for entry, own in zip(entries, tiles, strict=True):
        without = cache.related(entry) if forget else []
        for pair in own:
            forgotten.setdefault(pair, without)

    def score(task: tuple[Features, list[int]]) -> Maps:
        return [member(*task).nll.cpu() for member in members]

    tasks = (
        (Features(tile, {spec.extractor: cache.grid(key, spec.extractor)}), without)
        for (tile, key), without in forgotten.items()
    )
    scored = dict(zip(forgotten, hardware.side_by_side(score, tasks, len(forgotten)), strict=True))
    return [
        [stitched([tile for tile, _ in own], [scored[pair][k] for pair in own]) for own in tiles]
        for k in range(len(members))
    ]


def _tossed(
    cache: FeatureCache,
    spec: MemberSpec,
    items: Sequence[int],
    count: int,
    generator: torch.Generator,
    mask: Mask | None,
) -> Iterator[tuple[Entry, Tile, Tensor, Tensor]]:
    """Each tile's grid in its context, and which of its patches chance takes."""
    region = cache.plan.input.reading.region
    tiles = [(e, *own) for e in cache.entries(items) for own in cache.tiles(e, spec.scale)]
    chances = [_chances(tile, region).repeat(len(e.items), 1, 1) for e, tile, _ in tiles]
    share = count / sum(own.sum().item() for own in chances)
    for (entry, tile, key), chance in zip(tiles, chances, strict=True):
        grid = CONTEXTS[spec.context].apply(cache.grid(key, spec.extractor).cpu())
        allowed = chance if mask is None else chance * mask(entry.items[0], tile)
        allowed = F.interpolate(allowed[None], grid.shape[2:])[0]
        coarseness = chance.numel() / allowed.numel()
        is_taken = torch.rand(allowed.shape, generator=generator) < share * coarseness * allowed
        yield entry, tile, grid, is_taken


def folds_of(cache: FeatureCache, spec: MemberSpec, strata: Sequence[Sequence[int]]) -> Folds:
    """A stratum that is too small for a template of its own joins the largest."""
    largest, *others = sorted(strata, key=len, reverse=True)
    small = [item for own in others if len(own) < _MIN_FOR_TEMPLATE for item in own]
    kinds = [[*small, *largest], *(own for own in others if len(own) >= _MIN_FOR_TEMPLATE)]

    tiles = []
    for kind, items in enumerate(kinds):
        own = [
            (kind, e, *pair) for e in cache.entries(items) for pair in cache.tiles(e, spec.scale)
        ]
        tiles += own[:MAX_GRIDS]

    def grid(key: Any) -> Tensor:
        return CONTEXTS[spec.context].apply(cache.grid(key, spec.extractor).cpu())

    # Resizing blurs a rigid part's template, so all are brought to the commonest size.
    commonest = mode(tile.size for _, _, tile, _ in tiles)
    typical = next(key for _, _, tile, key in tiles if tile.size == commonest)
    grids = ((kind, cache.plan.group(entry.items[0]), grid(key)) for kind, entry, _, key in tiles)
    return Folds(grids, grid(typical).shape[1:])


def weighted(
    cache: FeatureCache, specs: Iterable[MemberSpec], items: Sequence[int] = ()
) -> list[MemberSpec]:
    """A template of colours counts by how well it predicts the good photos, or these `items`.

    Synthetic anomalies cannot tell: they show it no better on a rigid part than on a texture.
    """
    weights: dict[int, float] = {}

    def weight_of(spec: MemberSpec) -> float:
        if spec.extractor != COLOUR or not CONTEXTS[spec.context].has_template:
            return 1.0
        if spec.scale not in weights:
            folds = folds_of(cache, spec, [items or cache.plan.fitted(spec.scale)])
            variance, corners = folds.unexplained()
            weight = math.log(np.clip(variance, 1e-9, 1), _USUALLY_LEFT) ** 3 * (1 - corners)
            weights[spec.scale] = round(float(np.clip(weight, *_WEIGHTS)), 2)
        return weights[spec.scale]

    return [spec.model_copy(update={"weight": weight_of(spec)}) for spec in specs]


def _trend(patches: Tensor, basis: Tensor) -> Tensor:
    ridge = 1e-3 * torch.eye(basis.shape[1])
    return torch.linalg.solve(basis.T @ basis + ridge, basis.T @ patches)


def _chances(tile: Tile, region: str | None) -> Tensor:
    scale, rows, columns = tile
    if region is None or not scale:
        return torch.ones(tile.size)
    inside = torch.tensor(region_at(region, (rows.whole, columns.whole))).float()
    near = F.max_pool2d(inside[None], 3, 1, 1)[0]
    return near[rows.positions, columns.positions].clamp_min(_OUTSIDE)
