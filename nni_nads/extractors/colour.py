"""The colour of each patch, which a backbone is trained to overlook."""

from typing import Self

from torch import Tensor

from .base import Extractor

COLOUR = "colour"  # its name among a detector's extractors
_DARKEST = 8  # grey levels
_FINE_ENOUGH = 448  # the scale at which one colour for each patch is


class Colour(Extractor):
    """As a share of the photo's brightness, so that stronger or weaker light changes nothing."""

    cells: int = 1

    def for_scale(self, scale: int) -> Self:
        """It costs next to nothing, so it stays fine where the backbone's patches are coarse."""
        return self.model_copy(update={"cells": max(1, round(_FINE_ENOUGH / scale))})

    @property
    def positions_a_patch(self) -> int:
        return self.cells

    def extract(self, items: Tensor) -> Tensor:
        pixels = items.float()
        return pixels / (pixels.mean((1, 2, 3), keepdim=True) + _DARKEST)
