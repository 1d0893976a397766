"""A member of the ensemble: it scores each patch of an extractor's grid under a density."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import Tensor, nn

from ..common.box_mean import box_mean
from ..common.tensors import bounded, under
from ..densities import Density, find_density
from ..densities.base import grid_of, patches_of
from ..extractors.base import as_grid
from ..extractors.colour import COLOUR
from ..flow.spaces import FlowSpec
from .corrections import Correction
from .likeness import REMEMBERED, Likeness, to_remember
from .pooling import PEAK, Pooling, pooled
from .reading import Features, Wanted
from .template import Template
from .tiling import Span, Tile, stitched


class Context(NamedTuple):
    """What is averaged into a patch, or subtracted from it, before a density scores it."""

    apply: Callable[[Tensor], Tensor]  # from a grid to a grid
    waves: int = 1  # the cosines along each axis by which the mean patch changes with its position
    has_template: bool = False  # whether that mean also depends on the rest of the photo


CONTEXTS = {
    "alone": Context(lambda x: x),
    "neighbours": Context(box_mean),
    "position": Context(lambda x: x, waves=6),  # up to format 5
    "template": Context(box_mean, has_template=True),  # up to format 5
    "layout": Context(lambda x: x, has_template=True),
    "whole-image": Context(lambda x: x - x.mean((2, 3), keepdim=True)),  # up to format 5
    "flat": Context(lambda x: as_grid(x.flatten(1).float())),  # the whole item as one patch
}


class MemberSpec(BaseModel, frozen=True):
    """A member's scale, extractor, context, density and pooling."""

    scale: int = 0  # see `Tiling`; 0 for rows and small images
    extractor: str
    context: Literal[*CONTEXTS] = "alone"  # type: ignore[valid-type]
    density: str = "memory-bank"
    pooling: Pooling = PEAK
    weight: float = Field(default=1.0, gt=0)  # in the score
    likeness: Likeness = Likeness()
    correction: Correction = Correction()
    flow: FlowSpec | None = None  # over the density's residuals, in detectors of formats 2 and 3

    @property
    def layer(self) -> tuple[int, bool]:
        """The key of the members whose maps are averaged: one scale, and colour or not."""
        return self.scale, self.extractor == COLOUR


class Maps(NamedTuple):
    """A member's anomaly maps of a batch, each of shape (batch, height, width)."""

    nll: Tensor  # the negative log-density of each patch
    about_accepted: Tensor | None = None  # the same, measured from the nearest corrected patch


class Member(nn.Module):
    """Turns one extractor's grid of features into an anomaly map."""

    trend: Tensor  # (waves**2, channels): the mean patch, as a function of the position
    moments: Tensor  # (2, 2): see `moments_of`
    accepted: Tensor | None  # (patches, channels): of the false alarms that the user corrected
    rejected: Tensor | None  # (photos, patches, channels): the oddest patches of known defects

    def __init__(
        self, spec: MemberSpec, density: Density, trend: Tensor, template: Template | None = None
    ) -> None:
        super().__init__()
        self.spec, self.density, self.template = spec, density, template
        self.register_buffer("trend", trend)
        self.register_buffer("moments", torch.tensor([[0.0, 1.0], [0.0, 1.0]]))
        self.register_buffer("accepted", None)
        self.register_buffer("rejected", None)

    @classmethod
    def restore(cls, spec: MemberSpec, state: Mapping[str, Tensor]) -> Self:
        """Build the member that had this `state_dict`."""
        tensors = {name: x for name, x in under("density.", state).items() if "." not in name}
        density, template = find_density(spec.density)(**tensors), under("template.", state)
        self = cls(spec, density, state["trend"], Template(**template) if template else None)
        if spec.flow:
            density.flow = spec.flow.restore(
                (self.trend.shape[1], 1, 1), under("density.flow.", state)
            )
        self.moments = state["moments"]
        self.accepted, self.rejected = state.get("accepted"), state.get("rejected")
        return self

    def centred(self, features: Features, without: Sequence[int] = ()) -> Tensor:
        """Return the features as the density takes them: less any template, and less the mean."""
        grid = CONTEXTS[self.spec.context].apply(features.grids[self.spec.extractor])
        if self.template is not None:
            grid = grid - self.template(grid, without)
        basis = cosine_basis(grid, features.tile, math.isqrt(len(self.trend)))
        return grid_of(patches_of(grid) - basis @ self.trend, grid)

    def forward(self, features: Features, without: Sequence[int] = ()) -> Maps:
        """Score one tile, as if the groups of good photos `without` had never been seen."""
        grid, tile = self.centred(features, without), features.tile
        nll = self.density(grid, without)
        if self.rejected is not None:
            nll = self.spec.likeness.raised(nll, self.density, grid, self.rejected)
        if self.accepted is None:
            return Maps(_on_tile(nll, tile))
        return Maps(
            _on_tile(nll, tile), _on_tile(self.density.nll_about(grid, self.accepted), tile)
        )

    def oddest_patches(self, tiles: Iterable[Features], count: int) -> tuple[Tensor, Tensor]:
        """Return the anomalies of a photo's oddest patches, descending, and those patches."""
        grids = [self.centred(features) for features in tiles]
        nll = torch.cat([self.density.nll(grid).flatten() for grid in grids])
        anomalies, top = nll.topk(min(count, len(nll)))
        return anomalies, torch.cat([patches_of(grid)[0] for grid in grids])[top]

    def defect_patches(self, tiles: Iterable[Features]) -> Tensor:
        """Return the patches by which it knows a defective photo: (REMEMBERED, channels)."""
        return to_remember([self.oddest_patches([features], REMEMBERED) for features in tiles])

    def unexplained(self, defects: Tensor, tiles: Iterable[Features]) -> Tensor:
        """Return the share of each defect's anomaly that is left when a photo counts as good.

        `defects` holds their patches, of shape (defects, patches, channels). The share is near 0
        where the photo shows the same thing, and 1 or more where it shows nothing of the kind.
        """
        grid = defects.float().mT[..., None]
        photo = torch.cat([patches_of(self.centred(features))[0] for features in tiles])
        return self.density.nll_about(grid, photo).mean((1, 2)) / self.density.nll(grid).mean(
            (1, 2)
        )

    def corrected(self, maps: Maps) -> Tensor:
        if maps.about_accepted is None:
            return maps.nll
        return self.spec.correction.lowered(maps.nll, maps.about_accepted, self.moments)

    def standardised(self, nll: Tensor) -> Tensor:
        return (nll - self.moments[0, 0]) / self.moments[0, 1]

    def pooled(self, nll: Tensor) -> Tensor:
        return pooled(nll, self.spec.pooling, self.moments)


def wanted_by(members: Iterable[MemberSpec]) -> Wanted:
    """Return the extractors that these members need at each scale, the coarsest first."""
    pairs = sorted({(member.scale, member.extractor) for member in members})
    return {scale: [name for its, name in pairs if its == scale] for scale, _ in pairs}


def stitched_maps(
    members: Sequence[Member], tiles: Iterable[Features], without: Sequence[int] = ()
) -> list[Maps]:
    """Return each member's maps of a batch, stitched from those of its tiles."""
    parts: list[dict[Tile, Maps]] = [{} for _ in members]
    for features in tiles:
        for member, by_tile in zip(members, parts, strict=True):
            if member.spec.scale == features.tile.scale:
                by_tile[features.tile] = member(features, without)
    return [
        Maps._make(
            None if maps[0] is None else stitched(list(by_tile), maps)
            for maps in zip(*by_tile.values(), strict=True)
        )
        for by_tile in parts
    ]


def cosine_basis(grid: Tensor, tile: Tile, waves: int) -> Tensor:
    """Return cosines of each patch's position on its photo, of shape (patches, waves**2)."""
    down, across = (
        (math.pi * _along(span, count)[:, None] * torch.arange(waves)).cos()
        for span, count in zip(tile[1:], grid.shape[2:], strict=True)
    )
    return (down[:, None, :, None] * across[None, :, None, :]).flatten(2).flatten(0, 1).to(grid)


def _along(span: Span, count: int) -> Tensor:
    return (span.start + (torch.arange(count) + 0.5) * span.length / count) / span.whole


def _on_tile(nll: Tensor, tile: Tile) -> Tensor:
    """Resize a map to its tile's patches, since an extractor's grid may be coarser."""
    if tile.scale and (torch.compiler.is_compiling() or nll.shape[1:] != tile.size):
        nll = F.interpolate(nll[:, None], tile.size, mode="bilinear")[:, 0]
    return bounded(nll)
