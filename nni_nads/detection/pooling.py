"""From the members' maps of an item to one score."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..box_mean import box_mean

HOTTEST = 3  # positions, whose mean is a map's peak
# The least spread of the peaks, in deviations of a position; and its share that few items add.
_LEAST_SPREAD, _UNSURE = 0.25, 3.0

_SURROUND, _SURROUND_SHARE = 3, 0.8  # positions each way; at 1, a wide defect would have only edges

# What is made of a member's map, (batch, h, w), before the hottest positions give the score.
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "peak": lambda x: x,
    "area": box_mean,
    "contrast": lambda x: x - _SURROUND_SHARE * box_mean(x, _SURROUND),
    "mean": lambda x: x.mean((1, 2), keepdim=True).expand_as(x),
    "log": lambda x: x.sign() * x.abs().log1p(),  # a few whole items lie very far from all others
}


def moments_of(maps: Sequence[Tensor], pooling: str, weight: float = 1.0) -> Tensor:
    """A centre and a unit for a member's maps as they are, and pooled; from those of normal items.

    The second unit is the spread of their peaks, over its `weight`. So a member that finds some odd
    place in every good photo has little say.
    """
    own = [POOLINGS[pooling](x) for x in maps]
    peaks = torch.cat([hottest_mean(x.flatten(1), HOTTEST) for x in own])
    mean, deviation = _of_positions(own)
    spread = robust_moments(peaks)[1].maximum((_LEAST_SPREAD + _UNSURE / len(peaks)) * deviation)
    return torch.stack([_of_positions(maps), torch.stack([mean, spread / weight])])


def robust_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """A median and a deviation along the last axis, in which the top quarter has no say."""
    low, median, high = values.quantile(values.new_tensor([0.16, 0.5, 0.75]), -1)
    return median, (high - low) / 1.67  # as far as those lie apart in a normal law


def pooled(nll: Tensor, pooling: str, moments: Tensor) -> Tensor:
    return (POOLINGS[pooling](nll) - moments[1, 0]) / moments[1, 1]


def peak(maps: Sequence[Tensor], sights: Sequence[Hashable], hottest: int) -> Tensor:
    """The members' pooled maps as one score.

    Those of one sight are averaged first, so that what only one member finds odd fades. Sights
    are joined after their peaks are taken: a small defect shows on the fine grid alone.
    """
    peaks = []
    for sight in dict.fromkeys(sights):
        own = [x for x, its in zip(maps, sights, strict=True) if its == sight]
        peaks.append(hottest_mean(torch.stack(own).sum(0).flatten(1), hottest))
    return torch.stack(peaks).sum(0) / len(maps)


def hottest_mean(positions: Tensor, hottest: int) -> Tensor:
    return positions.topk(min(hottest, positions.shape[-1])).values.mean(-1)


def _of_positions(maps: Sequence[Tensor]) -> Tensor:
    std, mean = torch.std_mean(torch.cat([own.flatten() for own in maps]), correction=0)
    return torch.stack([mean, std.clamp_min(1e-4 * (1 + mean.abs()))])
