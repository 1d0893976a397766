"""Where on the frame the part lies, so that a crumb or a neighbour beside it counts for less.

A plain background is much the same from one good photo to the next, and a part never is. So the
good photos' own maps show the part. They are even on a texture, or where a part may lie anywhere.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..box_mean import box_mean

Foreground = list[list[float]]  # what each place counts for, on a grid over the whole frame

BACKGROUND_WEIGHT = 0.5  # not 0, or a foreign object beside the part would pass
_SIDE = 32
_PART = 0.9  # a quantile of the places: a mark on under a tenth of a sheet is not the part
_PLAIN, _BUSY = 0.4, 0.8  # a place's squared distances, as shares of the part's
_LEAST_BACKGROUND = 0.1  # of the frame


def find_foreground(kinds: Sequence[Sequence[Tensor]]) -> Foreground | None:
    """Given, for each kind, its photos' squared distances `(1, h, w)` from other good photos.

    None if the whole frame counts alike.
    """
    shares = torch.stack([_shares(maps) for maps in kinds]).amax(0)
    plainness = ((_BUSY - shares) / (_BUSY - _PLAIN)).clamp(0, 1)
    if plainness.mean() < _LEAST_BACKGROUND:
        return None
    return (1 - (1 - BACKGROUND_WEIGHT) * plainness[0]).double().round(decimals=2).tolist()


def on_foreground(maps: Tensor, foreground: Tensor | None) -> Tensor:
    """Maps `(batch, h, w)` about zero, each place by what it counts for."""
    if foreground is None:
        return maps
    return maps * F.interpolate(foreground[None, None], maps.shape[1:], mode="bilinear")[0]


def _shares(maps: Sequence[Tensor]) -> Tensor:
    mean = box_mean(torch.stack([F.adaptive_avg_pool2d(own, _SIDE) for own in maps]).mean(0))
    shares = (mean + 1e-6) / (mean.quantile(_PART) + 1e-6)
    # A plain face between a part's edges belongs to it, and so does a margin around them.
    filled = torch.maximum(_between(shares, 1), _between(shares, 2))
    return F.max_pool2d(filled, 3, 1, 1)


def _between(x: Tensor, axis: int) -> Tensor:
    """At each place, the lower of the highest values to either side."""
    return torch.minimum(x.cummax(axis).values, x.flip(axis).cummax(axis).values.flip(axis))
