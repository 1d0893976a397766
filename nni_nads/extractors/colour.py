"""Extracts the colour of each patch, which pretrained backbones tend to ignore."""

from typing import Self

import torch
from torch import Tensor

from .base import Extractor

COLOUR = "colour"  # its name among a detector's extractors
_FINE_ENOUGH = 448  # the scale from which one colour for each patch is enough
_BLUR = 0.9  # a sharper grid aliases, and could not be shifted by a part of a cell


class Colour(Extractor):
    """Divides the pixels by the photo's mean brightness, so that the light's strength cancels."""

    cells: int = 1  # along each side of a patch
    blur: float = 0.0  # the deviation, in cells, of the Gaussian that pools; 0 for a plain mean
    darkest: float = 8.0  # grey levels that are added to the brightness

    def for_scale(self, scale: int) -> Self:
        """Return a copy for photos resized to `scale`, with more cells where patches are coarse."""
        return self.model_copy(update={"cells": max(1, round(_FINE_ENOUGH / scale)), "blur": _BLUR})

    @property
    def positions_a_patch(self) -> int:
        return self.cells

    def extract(self, items: Tensor) -> Tensor:
        pixels = items.float()
        return pixels / (pixels.mean((1, 2, 3), keepdim=True) + self.darkest)

    def pooled(self, grid: Tensor, side: int) -> Tensor:
        if not self.blur:
            return super().pooled(grid, side)

        def weights(length: int) -> Tensor:
            pixels = (torch.arange(length).to(grid) + 0.5) / side
            gaps = pixels - torch.arange(length // side).to(grid)[:, None] - 0.5
            return (-0.5 * (gaps / self.blur).square()).clamp_min(-30).softmax(1)  # no denormals

        return weights(grid.shape[2]) @ grid @ weights(grid.shape[3]).T
