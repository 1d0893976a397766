"""The kinds of product among the normal items, and which of them a new item is nearest to."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ..densities.base import Output

_MAX_KINDS, _MAX_CUTS = 12, 60
_APART = 1.5  # the gap between two kinds, over the larger of their radii
_MIN_COVERED = 0.85  # of the points, by clusters that are large enough
_MIN_RADIUS = 0.03  # of a centre's length


class Kinds(nn.Module):
    scaling: Tensor  # (D,), by which embeddings are multiplied first
    centres: Tensor  # (kinds, D)
    radii: Tensor  # (kinds,)
    heat: Tensor  # (kinds, 2): the gain and the offset that bring each one's heat to the first's
    levels: Tensor | None  # (kinds, members, 2): the same for the maps of photos

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name in ("scaling", "centres", "radii", "heat"):
            self.register_buffer(name, tensors[name])
        self.register_buffer("levels", tensors.get("levels"))

    @classmethod
    def fit(cls, embeddings: Tensor, kinds: Tensor, scaling: Tensor) -> Self:
        points = [(embeddings * scaling)[kinds == kind] for kind in range(int(kinds.max()) + 1)]
        centres = torch.stack([own.mean(0) for own in points])
        least = (_MIN_RADIUS * centres.norm(dim=1)).clamp_min(1e-6)
        radii = torch.stack([_radius(own) for own in points]).maximum(least)
        heat = torch.tensor([1.0, 0.0]).repeat(len(points), 1)
        return cls(scaling=scaling, centres=centres, radii=radii, heat=heat)

    def __len__(self) -> int:
        return len(self.centres)

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Each item's nearest kind, and its distance from that in the kind's radii."""
        squares = ((embeddings * self.scaling)[:, None] - self.centres).square().sum(2)
        nearest, kind = squares.min(1)
        return kind, nearest.sqrt() / self.radii[kind]

    def levelled(self, outputs: Sequence[Output], kind: Tensor) -> Sequence[Output]:
        """So that each member has the say that it would have with only that kind of product."""
        if self.levels is None:
            return outputs
        levels = self.levels[kind].permute(1, 2, 0)[..., None, None]
        return [
            Output._make(None if x is None else gain * x + offset for x in own)
            for own, (gain, offset) in zip(outputs, levels, strict=True)
        ]


def find_kinds(points: Tensor, fewest: int) -> Tensor:
    """Each point's kind, the commonest first: clusters of `fewest` or more with wide gaps between.

    Any other point goes with the nearest of them.
    """
    from scipy.cluster import hierarchy  # takes a while, which scoring does without

    best = [torch.arange(len(points))]
    if len(points) >= 2 * fewest:
        distances = torch.cdist(points, points)
        tree = hierarchy.linkage(points.double().numpy(), "average")
        for cuts in range(2, min(len(points), _MAX_CUTS)):
            labels = hierarchy.fcluster(tree, cuts, "maxclust")
            clusters = [torch.from_numpy(np.flatnonzero(labels == k)) for k in np.unique(labels)]
            clusters = sorted(
                (own for own in clusters if len(own) >= fewest), key=len, reverse=True
            )
            if sum(map(len, clusters)) < _MIN_COVERED * len(points):
                break
            if len(best) < len(clusters) <= _MAX_KINDS and _are_apart(points, distances, clusters):
                best = clusters
    return torch.cdist(points, torch.stack([points[own].mean(0) for own in best])).argmin(1)


def _are_apart(points: Tensor, distances: Tensor, clusters: list[Tensor]) -> bool:
    radii = [_radius(points[own]) for own in clusters]
    return all(
        distances[clusters[a]][:, clusters[b]].min() > _APART * max(radii[a], radii[b])
        for a in range(len(clusters))
        for b in range(a)
    )


def _radius(points: Tensor) -> Tensor:
    return (points - points.mean(0)).square().sum(1).mean().sqrt()
