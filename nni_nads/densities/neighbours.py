"""Nearest neighbours, among positions and among patches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 256  # patches whose distances to all centres stay in the cache
_BLOCK = 64


def box_mean(x: Tensor) -> Tensor:
    """Each position's mean with the eight around it."""
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def nearest(points: Tensor, centres: Tensor, barred: Tensor | None = None) -> Tensor:
    """The index of each point's nearest centre.

    Those that are `barred` are left out: the same ones for all points, or a row for each.
    """
    bias = -0.5 * centres.square().sum(1)
    if barred is not None and barred.ndim == 1:
        bias, barred = bias.masked_fill(barred, -math.inf), None
    if torch.compiler.is_compiling() and barred is None:  # a graph has no loop over a free size
        return _argmax(F.linear(points, centres, bias))
    found = []
    for start in range(0, points.shape[-2], _CHUNK):
        closeness = F.linear(points[..., start : start + _CHUNK, :], centres, bias)
        if barred is not None:
            closeness.masked_fill_(barred[start : start + _CHUNK], -math.inf)
        found.append(_argmax(closeness))
    return torch.cat(found, dim=-1)


def _argmax(x: Tensor) -> Tensor:
    """`x.argmax(-1)`, by way of blocks: torch vectorises `amax`, and not `argmax`."""
    if x.shape[-1] <= _BLOCK:
        return x.argmax(-1)
    if spare := -x.shape[-1] % _BLOCK:
        x = F.pad(x, (0, spare), value=-math.inf)
    blocks = x.unflatten(-1, (-1, _BLOCK))
    best = blocks.amax(-1).argmax(-1)
    within = blocks.gather(-2, best[..., None, None].expand(*best.shape, 1, _BLOCK))
    return _BLOCK * best + within[..., 0, :].argmax(-1)
