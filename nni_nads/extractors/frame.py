"""Measures a whole photo's colour, light and focus, to tell camera faults from product defects."""

import torch
from torch import Tensor

from .base import Extractor

FRAME = "frame"  # its name among a detector's extractors
EDGES = ("top", "bottom", "left", "right")
FIGURES = ("red", "green", "blue", "contrast", "grain", *EDGES)


class Frame(Extractor):
    """Extracts the `FIGURES`, of which detectors up to format 5 have the first four.

    They are the means of the colours, the grey levels' deviation, the typical step from one pixel
    to the next, and the brightness towards each edge.
    """

    def extract(self, items: Tensor) -> Tensor:
        pixels = items.float()
        grey = pixels.mean(1)
        steps = (grey - grey.roll(1, 2)).abs().flatten(1)
        grain = steps.minimum(steps.mean(1, keepdim=True)).mean(1)  # a few edges count for little
        others = [grey.std((1, 2), correction=0), grain, *_at_ends(grey), *_at_ends(grey.mT)]
        figures = torch.cat([pixels.mean((2, 3)).expand(-1, 3), torch.stack(others, 1)], dim=1)
        return figures[:, : self.shape[0]] if self.shape else figures


def _at_ends(grey: Tensor) -> list[Tensor]:
    """Return the brightness of the first rows and of the last, less the black outside a region."""
    depths = torch.arange(grey.shape[1], device=grey.device) / grey.shape[1]
    sums, counts = grey.sum(2), grey.sign().sum(2) + 1e-6
    return [(sums @ w) / (counts @ w) for w in ((-10 * depths).exp(), (10 * depths - 10).exp())]
