"""Fitting members to a random sample of cached patches, and their maps of cached items."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import hardware
from ..data.masks import region_at
from ..densities import Sample, find_density
from ..densities.base import patches_of, principal_axes
from ..detection.member import CONTEXTS, Member, cosine_basis, places
from ..detection.spec import MemberSpec
from ..extractors.extraction import Features
from ..extractors.tiling import Tile, stitched
from .cache import Entry, FeatureCache

Maps = list[Tensor]  # one member's: (batch, h, w) for each entry
Mask = Callable[[int, Tile], Tensor]  # which positions of a photo's tile to use
_POOL = 128_000  # patches
_OUTSIDE = 0.05  # the region: all is black there, and needs few patches

# In a conditional context, what a photo's side and its mean count for, in deviations of a patch.
_PLACE, _MEAN, _MEAN_AXES = 2.0, 0.5, 8
_FEW_CHANNELS, _STIFFER = 16, 4.0  # such a patch finds a match by chance wherever it may look


class Drawn(NamedTuple):
    """A sample of patches, and what centred them; see `Member`."""

    sample: Sample
    trend: Tensor
    conditions: Tensor | None

    def member(self, spec: MemberSpec) -> Member:
        density = find_density(spec.density).fit(self.sample)
        return Member(spec, density, self.trend, self.conditions)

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
    parts = []
    means: list[Tensor] = []
    for items in strata:
        for entry, tile, grid, is_taken in _tossed(cache, spec, items, count, generator, mask):
            which, where = is_taken.flatten(1).nonzero().T
            basis, patches = cosine_basis(grid, tile, context.waves), patches_of(grid)
            groups = torch.tensor([cache.plan.group(item) for item in entry.items])
            at = places(grid, tile)[where], len(means) + which
            parts.append((patches[which, where], basis[where], groups[which], *at))
            means.extend(patches.mean(1) if context.is_conditional else ())
    order = torch.randperm(sum(len(own[0]) for own in parts), generator=generator)
    patches, basis, groups, place, tiles = (torch.cat(c)[order] for c in zip(*parts, strict=True))
    trend, conditions = _trend(patches, basis), None
    patches.addmm_(basis, trend, alpha=-1)
    if context.is_conditional:
        conditions = _conditions(patches, centred := torch.stack(means) - trend)
        added = place @ conditions[:2] + (centred @ conditions[2:])[tiles]
        patches = torch.cat([patches, added], dim=1)
    is_private = not spec.scale  # each patch is then a whole item
    added_channels = patches.shape[1] - trend.shape[1]
    sample = Sample.of(patches, groups, capacity * len(strata), is_private, added_channels)
    return Drawn(sample, trend, conditions)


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
    return draw(cache, spec, strata, seed, count, capacity, mask)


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


def _conditions(patches: Tensor, means: Tensor) -> Tensor:
    """Given centred patches, and the means of their tiles."""
    axes = principal_axes(means)[1][:, -_MEAN_AXES:].float()
    deviation, of_means = (x.square().sum(1).mean().sqrt() for x in (patches[:4096], means @ axes))
    unit = deviation * (_STIFFER if patches.shape[1] < _FEW_CHANNELS else 1)
    gain = _MEAN / of_means.clamp_min(1e-3 * deviation + 1e-9)
    return unit * torch.block_diag(_PLACE * torch.eye(2), gain * axes)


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
