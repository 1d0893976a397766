"""Fitting base densities to normal patches, in closed form or nearly."""

import math
import warnings
from typing import NamedTuple

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from ..detection.patch_density import PatchDensity, nearest

_AXES = 96  # the directions along which the nearest centre is sought
_COMPONENTS, _PATCHES_A_COMPONENT = 64, 32
_SHRINKAGE = 0.05  # of the mean variance, added in every direction
_FOR_SPREADS = 12_000  # patches
MIN_AVERAGED = 3  # a stored centre that was one row or small image would give that item away


class Sample(NamedTuple):
    """Normal patches in their context, in random order, less their trend."""

    context: str
    patches: Tensor
    groups: Tensor
    trend: Tensor
    axes: Tensor


def ordered_sample(context: str, patches: Tensor, groups: Tensor, trend: Tensor) -> Sample:
    """Of patches that are in random order, and less their trend, already."""
    axes = _spread(patches[:_FOR_SPREADS])[1][:, -_AXES:].float()
    return Sample(context, patches, groups, trend, axes)


def gaussian(sample: Sample, size: int) -> PatchDensity:
    return _whitened(sample, torch.zeros_like(sample.patches[:1]))


def mixture(sample: Sample, size: int) -> PatchDensity:
    """Centres by k-means, with one covariance for all."""
    patches = sample.patches[:_FOR_SPREADS]
    count = max(1, min(_COMPONENTS, len(patches) // _PATCHES_A_COMPONENT))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # blank photos
        means = KMeans(count, init="random", n_init=1, max_iter=10, random_state=0)
        labels = torch.from_numpy(means.fit_predict(patches @ sample.axes))
    kept = (labels.bincount() >= min(MIN_AVERAGED, len(labels))).nonzero()[:, 0]
    return _whitened(sample, torch.stack([patches[labels == k].mean(0) for k in kept]))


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


def microaggregated(sample: Sample) -> Sample:
    """The means of disjoint groups of near neighbours, in place of the items themselves."""
    keys = sample.patches @ sample.axes
    groups: list[Tensor] = []
    lengths = keys.square().sum(1)  # infinite once an item is taken
    for item in lengths.argsort(descending=True, stable=True).tolist():  # far ones choose first
        if lengths[item] < math.inf and len(groups) < len(keys) // MIN_AVERAGED:
            distances = torch.addmv(lengths, keys, keys[item], alpha=-2)
            groups.append(distances.topk(MIN_AVERAGED, largest=False).indices)
            lengths[groups[-1]] = math.inf
    members = torch.stack(groups)
    members = members[members[:, 0].argsort()]  # in random order again
    return sample._replace(patches=sample.patches[members].mean(1), groups=members[:, 0])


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
