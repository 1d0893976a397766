"""A random sample of the good photos' patches, which base densities are fitted to."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.masks import region_at
from ...detection.patch_density import CONTEXTS, patches_of
from ...views.optics import Tile
from ..bases import Sample, ordered_sample
from .features import FeatureCache, good

Mask = Callable[[Tile], Tensor]  # which positions of a tile to use, on its grid

_OUTSIDE = 0.05  # the region: all is black there, and needs few patches


def sample_patches(
    cache: FeatureCache,
    items: Sequence[int],
    scale: int,
    layer: str,
    contexts: Sequence[str],
    count: int,
    seed: int,
    mask: Mask | None = None,
) -> list[Sample]:
    """About `count` patches of `items`, for each context."""
    generator = torch.Generator().manual_seed(seed)
    tiles = [(item, *own) for item in items for own in cache.tiles(good(item), scale)]
    chances = [_chances(tile, cache.plan.input.reading.region) for _, tile, _ in tiles]
    share = count / sum(own.sum().item() for own in chances)
    parts: dict[str, list[tuple[Tensor, ...]]] = {context: [] for context in contexts}
    for (item, tile, key), chance in zip(tiles, chances, strict=True):
        features = cache.features(key, layer).cpu()
        allowed = chance if mask is None else chance * mask(tile)
        allowed = F.interpolate(allowed[None, None], features.shape[2:])[0, 0]
        taken = torch.rand(allowed.shape, generator=generator) < share * allowed
        rows = taken.flatten().nonzero()[:, 0]
        for context, own in parts.items():
            patches, cosines = patches_of(features, tile, context, CONTEXTS[context].waves)
            own.append(
                (patches[0, rows], cosines[rows], torch.full_like(rows, cache.own.groups[item]))
            )

    samples = []
    for context, own in parts.items():
        patches, cosines, groups = map(torch.cat, zip(*own, strict=True))
        ridge = 1e-3 * torch.eye(cosines.shape[1])
        trend = torch.linalg.solve(cosines.T @ cosines + ridge, cosines.T @ patches)
        order = torch.randperm(len(patches), generator=generator)
        patches = (patches - cosines @ trend)[order]
        samples.append(ordered_sample(context, patches, groups[order], trend))
    return samples


def _chances(tile: Tile, region: str | None) -> Tensor:
    if region is None:
        return torch.ones(len(tile.rows.seen), len(tile.columns.seen))
    inside = torch.tensor(region_at(region, (tile.rows.whole, tile.columns.whole))).float()
    near = F.max_pool2d(inside[None], 3, 1, 1)[0]
    return near[list(tile.rows.seen)][:, list(tile.columns.seen)].clamp_min(_OUTSIDE)
