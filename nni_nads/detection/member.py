"""A member: an extractor's grid, put in a context, under a density, and pooled."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..box_mean import box_mean
from ..densities import Density, find_density
from ..densities.base import Output, grid_of, patches_of
from ..densities.flow import FlowDensity, bounded
from ..densities.spaces import build_flow
from ..extractors import Extractor
from ..extractors.base import as_grid
from ..extractors.extraction import Features
from ..extractors.tiling import Span, Tile, stitched
from ..flow import Flow
from ..tensors import under
from .likeness import raised
from .pooling import pooled
from .spec import FLOW, FlowSpec, MemberSpec
from .template import Template


class Context(NamedTuple):
    apply: Callable[[Tensor], Tensor]  # from a grid to a grid
    waves: int = 1  # along each axis, of the mean's change with the position
    has_template: bool = False  # whether that mean also depends on the rest of the photo


CONTEXTS = {
    "alone": Context(lambda x: x),
    "neighbours": Context(box_mean),
    "position": Context(lambda x: x, waves=6),
    "template": Context(box_mean, has_template=True),
    "whole-image": Context(lambda x: x - x.mean((2, 3), keepdim=True)),
    "flat": Context(lambda x: as_grid(x.flatten(1).float())),  # the whole item as one patch
}


class Member(nn.Module):
    trend: Tensor | None  # (waves**2, C): the mean patch, as a function of the position
    moments: Tensor  # (2, 2): see `moments_of`
    accepted: Tensor | None  # (K, C): patches of the false alarms that the user corrected
    rejected: Tensor | None  # (photos, K, C): the oddest patches of known defects

    def __init__(
        self,
        spec: MemberSpec,
        density: Density,
        trend: Tensor | None = None,
        template: Template | None = None,
        rejected: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.density, self.template = spec, density, template
        self.register_buffer("trend", trend)
        self.register_buffer("moments", torch.tensor([[0.0, 1.0], [0.0, 1.0]]))
        self.register_buffer("accepted", None)
        self.register_buffer("rejected", rejected)

    @classmethod
    def of_flow(cls, spec: MemberSpec, flow: Flow, extractor: Extractor) -> Self:
        assert spec.flow is not None
        return cls(
            spec, FlowDensity(flow, extractor.shape, extractor.bit_depth, spec.flow.smoothing)
        )

    @classmethod
    def restore(cls, spec: MemberSpec, extractor: Extractor, state: Mapping[str, Tensor]) -> Self:
        """From its `state_dict`."""
        own = under("density.", state)
        if spec.density == FLOW and spec.flow:
            self = cls.of_flow(spec, _restored(spec.flow, extractor.shape, own), extractor)
        else:
            tensors = {name: tensor for name, tensor in own.items() if "." not in name}
            density = find_density(spec.density)(**tensors)
            template = under("template.", state)
            self = cls(spec, density, state["trend"], Template(**template) if template else None)
            if spec.flow:  # which is alike at every position
                self.density.flow = _restored(spec.flow, (self.channels, 1, 1), own)
        self.moments = state["moments"]
        self.accepted, self.rejected = state.get("accepted"), state.get("rejected")
        return self

    @property
    def channels(self) -> int:
        assert self.trend is not None
        return self.trend.shape[1]

    def centred(self, features: Features, without: Sequence[int] = ()) -> Tensor:
        """Its grid as the density takes it: in its context, less the template and the trend."""
        grid = CONTEXTS[self.spec.context].apply(features.grids[self.spec.extractor])
        if self.template is not None:
            grid = grid - self.template(grid, without)
        if self.trend is None:
            return grid
        basis = cosine_basis(grid, features.tile, math.isqrt(len(self.trend)))
        return grid_of(patches_of(grid) - basis @ self.trend, grid)

    def forward(self, features: Features, without: Sequence[int] = ()) -> Output:
        grid, tile = self.centred(features, without), features.tile
        output, corrected = self.density(grid, without), None
        if self.rejected is not None:
            output = output._replace(nll=raised(output.nll, self.density, grid, self.rejected))
        if self.accepted is not None:
            corrected = _on_tile(self.density.nll_about(grid, self.accepted), tile)
        return output._replace(nll=_on_tile(output.nll, tile), corrected=corrected)

    def standardised(self, nll: Tensor) -> Tensor:
        return (nll - self.moments[0, 0]) / self.moments[0, 1]

    def pooled(self, nll: Tensor) -> Tensor:
        return pooled(nll, self.spec.pooling, self.moments)


def outputs_of(
    members: Sequence[Member], features: Iterable[Features], without: Sequence[int] = ()
) -> list[Output]:
    """Each member's output for a batch, stitched from its tiles."""
    parts: list[dict[Tile, Output]] = [{} for _ in members]
    for own in features:
        for member, by_tile in zip(members, parts, strict=True):
            if member.spec.scale == own.tile.scale:
                by_tile[own.tile] = member(own, without)
    return [
        Output._make(
            None if maps[0] is None else stitched(list(by_tile), maps)
            for maps in zip(*by_tile.values(), strict=True)
        )
        for by_tile in parts
    ]


def cosine_basis(grid: Tensor, tile: Tile, waves: int) -> Tensor:
    """Of each patch's position on its photo: `(h * w, waves**2)`."""
    down, across = (
        (math.pi * _along(span, count)[:, None] * torch.arange(waves)).cos()
        for span, count in zip(tile[1:], grid.shape[2:], strict=True)
    )
    return (down[:, None, :, None] * across[None, :, None, :]).flatten(2).flatten(0, 1).to(grid)


def _along(span: Span, count: int) -> Tensor:
    return (span.start + (torch.arange(count) + 0.5) * span.length / count) / span.whole


def _on_tile(nll: Tensor, tile: Tile) -> Tensor:
    """An extractor's grid may be coarser than its tile's."""
    if tile.scale and (torch.compiler.is_compiling() or nll.shape[1:] != tile.size):
        nll = F.interpolate(nll[:, None], tile.size, mode="bilinear")[:, 0]
    return bounded(nll)


def _restored(spec: FlowSpec, shape: Sequence[int], state: Mapping[str, Tensor]) -> Flow:
    with torch.random.fork_rng(devices=[]):
        flow = build_flow(spec.space, shape, spec.sizes, spec.architecture)
    flow.load_state_dict(under("flow.", state))
    flow.accelerate()
    return flow
