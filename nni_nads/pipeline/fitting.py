"""Fitting members to a random sample of cached patches, and their maps of cached items."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import hardware
from ..data.masks import region_at
from ..densities import Sample, find_density
from ..densities.base import patches_of
from ..detection.member import CONTEXTS, Member, cosine_basis
from ..detection.spec import MemberSpec
from ..extractors.extraction import Features
from ..extractors.tiling import Tile, stitched
from .cache import Entry, FeatureCache

Maps = list[Tensor]  # one member's: (batch, h, w) for each entry
Mask = Callable[[int, Tile], Tensor]  # which positions of a photo's tile to use
_MIN_SAMPLE = 24_000  # patches
_OUTSIDE = 0.05  # the region: all is black there, and needs few patches


def drawn_sample(
    cache: FeatureCache,
    spec: MemberSpec,
    strata: Sequence[Sequence[int]],
    seed: int,
    capacity: int,
    mask: Mask | None = None,
) -> tuple[Tensor, Sample]:
    """For a member that is kept: its trend, and a sample that starts with `capacity` patches of
    each stratum.
    """
    generator, count = torch.Generator().manual_seed(seed), max(capacity, _MIN_SAMPLE)
    firsts, rests = [], []
    for items in strata:
        drawn = _drawn(cache, [spec], items, count, generator, mask)[spec.context]
        firsts.append([own[:capacity] for own in drawn])
        rests.append([own[capacity:] for own in drawn])
    parts = [_shuffled(own, generator) for own in (firsts, rests)]
    patches, basis, groups = map(torch.cat, zip(*parts, strict=True))
    trend, is_private = _trend(patches, basis), not spec.scale  # each patch is then a whole item
    return trend, Sample.of(patches - basis @ trend, groups, len(parts[0][0]), is_private)


def fitted_to(spec: MemberSpec, trend: Tensor, sample: Sample) -> Member:
    return Member(spec, find_density(spec.density).fit(sample), trend)


def fit_candidates(
    cache: FeatureCache,
    specs: Sequence[MemberSpec],
    items: Sequence[int],
    seed: int,
    count: int,
    capacity: int,
) -> list[Member]:
    """Of one scale and extractor, to about `count` patches of `items`."""
    generator, samples = torch.Generator().manual_seed(seed), {}
    for context, (patches, basis, groups) in _drawn(cache, specs, items, count, generator).items():
        trend = _trend(patches, basis)
        samples[context] = trend, Sample.of(patches - basis @ trend, groups, capacity)
    return [fitted_to(spec, *samples[spec.context]) for spec in specs]


@torch.no_grad()
def maps_of(
    cache: FeatureCache, entries: Sequence[Entry], members: Sequence[Member], forget: bool = True
) -> list[Maps]:
    """Those of members of one scale and extractor. A tile that entries share is scored once."""
    members, spec = [member.to(hardware.device()) for member in members], members[0].spec
    scored: dict[tuple[Tile, Any], list[Tensor]] = {}
    maps: list[Maps] = [[] for _ in members]
    for entry in entries:
        tiles, without = cache.tiles(entry, spec.scale), cache.related(entry) if forget else []
        for tile, key in tiles:
            if (tile, key) not in scored:
                features = Features(tile, {spec.extractor: cache.grid(key, spec.extractor)})
                scored[tile, key] = [member(features, without).nll.cpu() for member in members]
        for k, own in enumerate(maps):
            own.append(stitched([tile for tile, _ in tiles], [scored[pair][k] for pair in tiles]))
    return maps


def _drawn(
    cache: FeatureCache,
    specs: Sequence[MemberSpec],
    items: Sequence[int],
    count: int,
    generator: torch.Generator,
    mask: Mask | None = None,
) -> dict[str, list[Tensor]]:
    """For each context, in random order: some patches, their positions' basis, and their groups."""
    plan, scale, extractor = cache.plan, specs[0].scale, specs[0].extractor
    tiles = [(e, *own) for e in cache.entries(items) for own in cache.tiles(e, scale)]
    chances = [
        _chances(tile, plan.input.reading.region).repeat(len(e.items), 1, 1) for e, tile, _ in tiles
    ]
    share = count / sum(own.sum().item() for own in chances)
    parts: dict[str, list[tuple[Tensor, ...]]] = {spec.context: [] for spec in specs}
    for (entry, tile, key), chance in zip(tiles, chances, strict=True):
        features = cache.grid(key, extractor).cpu()
        grids = {context: CONTEXTS[context].apply(features) for context in parts}
        size = grids[specs[0].context].shape[2:]
        allowed = chance if mask is None else chance * mask(entry.items[0], tile)
        allowed = F.interpolate(allowed[None], size)[0]
        coarseness = chance.numel() / allowed.numel()
        is_taken = torch.rand(allowed.shape, generator=generator) < share * coarseness * allowed
        which, where = is_taken.flatten(1).nonzero().T
        groups = torch.tensor([plan.group(item) for item in entry.items])[which]
        for context, grid in grids.items():
            basis = cosine_basis(grid, tile, CONTEXTS[context].waves)
            parts[context].append((patches_of(grid)[which, where], basis[where], groups))
    return {context: _shuffled(own, generator) for context, own in parts.items()}


def _shuffled(parts: Sequence[Sequence[Tensor]], generator: torch.Generator) -> list[Tensor]:
    columns = list(map(torch.cat, zip(*parts, strict=True)))
    order = torch.randperm(len(columns[0]), generator=generator)
    return [own[order] for own in columns]


def _trend(patches: Tensor, basis: Tensor) -> Tensor:
    ridge = 1e-3 * torch.eye(basis.shape[1])
    return torch.linalg.solve(basis.T @ basis + ridge, basis.T @ patches)


def _chances(tile: Tile, region: str | None) -> Tensor:
    scale, rows, columns = tile
    if region is None or not scale:
        return torch.ones(rows.length, columns.length)
    inside = torch.tensor(region_at(region, (rows.whole, columns.whole))).float()
    near = F.max_pool2d(inside[None], 3, 1, 1)[0]
    return near[rows.positions, columns.positions].clamp_min(_OUTSIDE)
