"""False alarms that the user has corrected: as patches of photos, or as whole items.

Either can only lower a score, so the calibration that was made without them still holds.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ..box_mean import box_mean
from ..densities.base import Output, patches_of
from ..extractors.extraction import Features
from .kinds import Kinds
from .member import Member

_ODD = 2.0  # deviations; a patch under that needs no correcting
_REACH = 3  # positions, around each, that make its area
_EXPLAINED, _UNEXPLAINED = 0.3, 0.7  # the shares of an area's excess that corrections leave
_MOST, _FEWEST, _BUDGET = 256, 16, 8192  # patches a photo, and of all photos of one update


@torch.no_grad()
def accept_patches(
    members: Sequence[Member],
    photos: Iterable[Iterable[Features]],
    of_kinds: Tensor,
    kinds: Kinds | None,
) -> None:
    """Give each member the patches of each photo that it finds least likely."""
    each = max(_FEWEST, min(_MOST, _BUDGET // len(of_kinds)))
    kept: list[list[Tensor]] = [[] if m.accepted is None else [m.accepted] for m in members]
    for photo, kind in zip(photos, of_kinds.split(1), strict=True):
        nlls, oddest = zip(*oddest_patches(members, photo, each), strict=True)
        maps: Sequence[Output] = [Output(nll[None, None]) for nll in nlls]
        maps = maps if kinds is None else kinds.levelled(maps, kind)
        for member, own, output, patches in zip(members, kept, maps, oddest, strict=True):
            count = int((member.standardised(output.nll) > _ODD).sum())
            own.append(patches[: max(1, count)].half())
    for member, own in zip(members, kept, strict=True):
        member.accepted = torch.cat(own)


def oddest_patches(
    members: Sequence[Member], photo: Iterable[Features], count: int
) -> list[tuple[Tensor, Tensor]]:
    """For each member, the negative log-densities of the oddest patches, and those patches."""
    best = [(m.moments.new_zeros(0), m.moments.new_zeros(0, m.channels)) for m in members]
    for features in photo:
        for k, member in enumerate(members):
            if member.spec.scale == features.tile.scale:
                grid = member.centred(features)
                nll = torch.cat([best[k][0], member.density.nll(grid).flatten()])
                top = nll.topk(min(count, len(nll))).indices
                best[k] = (nll[top], torch.cat([best[k][1], patches_of(grid)[0]])[top])
    return best


def corrected(member: Member, output: Output) -> Tensor:
    """Its map, with the areas let off that its accepted patches explain.

    A few photos cover a mark less closely than the fit's cover the rest. So where they explain most
    of a hot area, all of it is let off. It stays a little odd all the same, or a correction would
    dull the member to everything.
    """
    if output.corrected is None:
        return output.nll
    nll, floor = output.nll, member.moments[0, 0] + _ODD * member.moments[0, 1]
    before, after = (nll - floor).relu(), (nll.minimum(output.corrected) - floor).relu()
    left = box_mean(before * after, _REACH) / box_mean(before * before, _REACH).clamp_min(1e-12)
    kept = ((left - _EXPLAINED) / (_UNEXPLAINED - _EXPLAINED)).clamp(0, 1)
    return nll.minimum(floor + kept * after)


class AcceptedItems(nn.Module):
    """An item as near to one of them as normal items are to each other scores as they do."""

    embeddings: Tensor
    distances: Tensor  # ascending: the quantiles of normal items' distances to their nearest
    scores: Tensor  # the same quantiles of their scores

    def __init__(self, embeddings: Tensor, distances: Tensor, scores: Tensor) -> None:
        super().__init__()
        self.register_buffer("embeddings", embeddings)
        self.register_buffer("distances", distances)
        self.register_buffer("scores", scores)

    def forward(self, embedding: Tensor, scores: Tensor) -> Tensor:
        distance = (embedding[:, None] - self.embeddings).square().sum(2).amin(1).sqrt()
        bounds = torch.where(distance[:, None] <= self.distances, self.scores, math.inf)
        return torch.minimum(scores, bounds.amin(1))
