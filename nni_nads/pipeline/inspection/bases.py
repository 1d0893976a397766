"""Fitting base densities to normal patches, in closed form or nearly."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from ...detection.patch_density import CONTEXTS, PatchDensity, nearest, patches_of
from ...views.optics import Tile
from .features import FeatureCache, good

_AXES = 96  # the directions along which the nearest centre is sought
_COMPONENTS, _PATCHES_A_COMPONENT = 64, 32
_SHRINKAGE = 0.05  # of the mean variance, added in every direction
_FOR_SPREADS = 12_000  # patches

Mask = Callable[[Tile], Tensor]  # which positions of a tile to use, on its grid


class Sample(NamedTuple):
    """Normal patches in their context, in random order, less their trend."""

    context: str
    patches: Tensor
    groups: Tensor
    trend: Tensor
    axes: Tensor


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
        axes = _spread(patches[:_FOR_SPREADS])[1][:, -_AXES:].float()
        samples.append(Sample(context, patches, groups[order], trend, axes))
    return samples


def gaussian(sample: Sample, size: int) -> PatchDensity:
    return _whitened(sample, torch.zeros_like(sample.patches[:1]))


def mixture(sample: Sample, size: int) -> PatchDensity:
    """Centres by k-means, with one covariance for all."""
    patches = sample.patches[:_FOR_SPREADS]
    count = max(1, min(_COMPONENTS, len(patches) // _PATCHES_A_COMPONENT))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # blank photos
        means = KMeans(count, init="random", n_init=1, max_iter=10, random_state=0)
        labels = torch.from_numpy(means.fit_predict(patches @ sample.axes))
    return _whitened(sample, torch.stack([patches[labels == k].mean(0) for k in labels.unique()]))


def memory(sample: Sample, size: int) -> PatchDensity:
    """`size` remembered patches, with one variance for all directions.

    Whitening would stress the directions in which harmless marks differ as much as the others.
    """
    centres, owners = sample.patches[:size], sample.groups[:size]
    some, groups = sample.patches[-1024:], sample.groups[-1024:]
    others = nearest(some @ sample.axes, centres @ sample.axes, owners == groups[:, None])
    scaling = (some - centres[others]).square().mean().clamp_min(1e-4).rsqrt()
    return _density(sample, centres, owners, scaling)


BASES = {"gaussian": gaussian, "mixture": mixture, "memory": memory}


def _whitened(sample: Sample, centres: Tensor) -> PatchDensity:
    patches = sample.patches[: 2 * _FOR_SPREADS]
    variances, axes = _spread(
        patches - centres[nearest(patches @ sample.axes, centres @ sample.axes)]
    )
    shrunk = variances + (_SHRINKAGE * variances.mean()).clamp_min(1e-6)
    return _density(
        sample, centres, torch.full((len(centres),), -1), (axes * shrunk.rsqrt()).float()
    )


def _spread(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The variances about zero, ascending, and their directions."""
    return torch.linalg.eigh((rows.T @ rows).double() / len(rows))


def _density(sample: Sample, centres: Tensor, owners: Tensor, scaling: Tensor) -> PatchDensity:
    own = {"centres": centres.half(), "owners": owners.int(), "scaling": scaling}
    return PatchDensity(sample.context, own | {"trend": sample.trend, "axes": sample.axes})
