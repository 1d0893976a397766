"""How a whole frame is lit, by which a camera's faults are told from a part's."""

import torch
from torch import Tensor

from .base import Extractor

FRAME = "frame"  # its name among a detector's extractors
FIGURES = ("red", "green", "blue", "contrast")


class Frame(Extractor):
    """The mean of each colour, and the deviation of the grey levels."""

    def extract(self, items: Tensor) -> Tensor:
        pixels = items.flatten(2).float()
        contrast = pixels.mean(1).std(1, correction=0, keepdim=True)
        return torch.cat([pixels.mean(2).expand(-1, 3), contrast], dim=1)
