"""A random sample of the good photos' patches, which base densities are fitted to."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...detection.patch_density import CONTEXTS, patches_of
from ...views.optics import Tile
from ..bases import Sample, ordered_sample
from .features import FeatureCache, good

Mask = Callable[[Tile], Tensor]  # which positions of a tile to use, on its grid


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
    share = count / sum(len(tile.rows.seen) * len(tile.columns.seen) for _, tile, _ in tiles)
    parts: dict[str, list[tuple[Tensor, ...]]] = {context: [] for context in contexts}
    for item, tile, key in tiles:
        features = cache.features(key, layer).cpu()
        taken = torch.rand(features.shape[2:], generator=generator) < share
        if mask is not None:
            allowed = mask(tile)[None, None].float()
            taken &= torch.nn.functional.interpolate(allowed, taken.shape)[0, 0].bool()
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
