"""The colour of each patch, which a backbone is trained to overlook."""

from torch import Tensor

from .base import Extractor

COLOUR = "colour"  # its name among a detector's extractors
_DARKEST = 8  # grey levels


class Colour(Extractor):
    """As a share of the photo's brightness, so that stronger or weaker light changes nothing."""

    def extract(self, items: Tensor) -> Tensor:
        pixels = items.float()
        return pixels / (pixels.mean((1, 2, 3), keepdim=True) + _DARKEST)
