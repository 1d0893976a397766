"""The density of a patch's features: a context, a base density, and perhaps a flow on top.

All base densities have one form. A patch is measured from its nearest centre, and what remains is
scaled to be standard normal. A Gaussian has one centre, a mixture has a few dozen, and a memory
has thousands of normal patches. The flow then models those remainders.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..flow import Flow
from ..views.optics import Span, Tile

_CHUNK = 256  # patches whose distances to all centres stay in the cache
_BLOCK = 64


def box_mean(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


class Context(NamedTuple):
    describe: Callable[[Tensor], Tensor]  # from features to features, (batch, C, h, w)
    waves: int = 1  # along each axis, of the mean's change with the position


CONTEXTS = {
    "alone": Context(lambda x: x),
    "neighbours": Context(box_mean),
    "position": Context(lambda x: x, waves=6),
    "whole-image": Context(lambda x: x - x.mean((2, 3), keepdim=True)),
}


def patches_of(features: Tensor, tile: Tile, context: str, waves: int) -> tuple[Tensor, Tensor]:
    """The patches `(batch, h * w, C)` in their context, and the cosines of their places."""

    def along(span: Span, count: int) -> Tensor:
        places = span.start + (torch.arange(count) + 0.5) * span.length / count
        return (math.pi * places[:, None] / span.whole * torch.arange(waves)).cos()

    down, across = along(tile.rows, features.shape[2]), along(tile.columns, features.shape[3])
    patches = CONTEXTS[context].describe(features).flatten(2).transpose(1, 2)
    cosines = down[:, None, :, None] * across[None, :, None, :]
    return patches, cosines.flatten(2).flatten(0, 1).to(features)


def nearest(points: Tensor, centres: Tensor, barred: Tensor | None = None) -> Tensor:
    """The index of each point's nearest centre, leaving out those that are `barred`: the same ones
    for all points, or a row for each.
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
    if x.shape[-1] % _BLOCK:
        return x.argmax(-1)
    blocks = x.unflatten(-1, (-1, _BLOCK))
    best = blocks.amax(-1).argmax(-1)
    within = blocks.gather(-2, best[..., None, None].expand(*best.shape, 1, _BLOCK))
    return _BLOCK * best + within[..., 0, :].argmax(-1)


class PatchDensity(nn.Module):
    trend: Tensor  # (waves**2, C): the mean, as a function of the position
    centres: Tensor  # (K, C), in float16
    owners: Tensor  # (K,): the group of photos that a centre was taken from, or -1
    axes: Tensor  # (C, fewer): the main directions, along which the nearest centre is sought
    scaling: Tensor  # (C, C), or one number
    keys: Tensor

    NAMES = ("trend", "centres", "owners", "axes", "scaling")

    def __init__(self, context: str, state: Mapping[str, Tensor], flow: Flow | None = None) -> None:
        super().__init__()
        self.context, self.flow = context, flow
        for name in self.NAMES:
            self.register_buffer(name, state[name])
        self.register_buffer("keys", self.centres.float() @ self.axes, persistent=False)

    def with_flow(self, flow: Flow | None) -> "PatchDensity":
        return PatchDensity(self.context, {name: getattr(self, name) for name in self.NAMES}, flow)

    def patches(self, features: Tensor, tile: Tile) -> Tensor:
        """`(batch, h * w, C)`, in the terms of the centres."""
        patches, cosines = patches_of(features, tile, self.context, math.isqrt(len(self.trend)))
        return patches - cosines @ self.trend

    def remainders(self, features: Tensor, tile: Tile, without: Sequence[int] = ()) -> Tensor:
        """Standard normal under the base density. `without` forgets these groups' patches."""
        x = self.patches(features, tile)
        barred = torch.isin(self.owners, self.owners.new_tensor(without)) if without else None
        x = x - self.centres[nearest(x @ self.axes, self.keys, barred)]
        z = x @ self.scaling if self.scaling.ndim else x * self.scaling
        return z.transpose(1, 2).unflatten(2, features.shape[2:])

    def forward(self, features: Tensor, tile: Tile, without: Sequence[int] = ()) -> Tensor:
        return surprise_of(self.remainders(features, tile, without), tile, self.flow)


def surprise_of(z: Tensor, tile: Tile, flow: Flow | None) -> Tensor:
    """The negative log-density at each position of the tile, but for a constant."""
    surprise = 0.5 * z.square().sum(1) if flow is None else -flow.encode(z)[0].log_density()
    grid = (tile.rows.length, tile.columns.length)
    if not torch.compiler.is_compiling() and surprise.shape[1:] == grid:
        return surprise
    return F.interpolate(surprise[:, None], grid, mode="bilinear")[:, 0]  # a coarser layer's
