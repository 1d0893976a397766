"""A small image or a row as one vector, with no backbone. Near vectors mean alike items."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_DIRECTIONS = 8
_FAR = 1e4  # deviations; a remembered row is kept in float16


def shades(images: Tensor, side: int) -> Tensor:
    """A smaller copy, whatever its brightness."""
    return F.normalize(_shrunk((images.float() / 255).sqrt(), side).flatten(1))


def edges(images: Tensor, side: int) -> Tensor:
    """How much edge of each direction lies in each cell of a grid, whatever the contrast."""
    grey = F.pad((images.float() / 255).mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    down = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
    across = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
    strength = (down.square() + across.square()).sqrt() + 1e-6
    angles = torch.arange(_DIRECTIONS).to(grey)[:, None, None] * 2 * math.pi / _DIRECTIONS
    cosines = (across * angles.cos() + down * angles.sin()) / strength
    cells = _shrunk(cosines.relu() ** 3 * strength, max(1, side // 2))
    return F.normalize((cells + 1e-9).sqrt().flatten(1))


def standard(deviations: Tensor, side: int) -> Tensor:
    return deviations.clamp(-_FAR, _FAR)


def damped(deviations: Tensor, side: int) -> Tensor:
    """For columns with heavy tails, whose few large values would decide every distance."""
    return (deviations / 0.5).asinh()


Description = Callable[[Tensor, int], Tensor]
OF_IMAGES: dict[str, Description] = {"edges": edges, "shades": shades}  # of uint8 (n, C, H, W)
OF_ROWS: dict[str, Description] = {"standard": standard, "damped": damped}  # of standardised rows


def _shrunk(maps: Tensor, side: int) -> Tensor:
    """Each cell takes in part of its neighbours, so that a small shift changes little."""

    def weights(length: int) -> Tensor:
        cells = min(side, length)
        places = (torch.arange(length).to(maps) + 0.5) * cells / length
        tents = (1 - (places - torch.arange(cells).to(maps)[:, None] - 0.5).abs()).relu()
        return tents / tents.sum(1, keepdim=True)

    return weights(maps.shape[2]) @ maps @ weights(maps.shape[3]).T
