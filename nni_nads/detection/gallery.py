"""Normal items that a detector keeps, so that it can show what a new one resembles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MAX_REFERENCES = 2000
MAX_SUSPECTS = 24
_THUMBNAIL_SIDE = 48


class Gallery(NamedTuple):
    embeddings: Tensor  # of the references
    references: Tensor  # uint8 thumbnails; empty for rows of numbers
    suspects: Tensor

    def nearest(self, embeddings: Tensor, count: int) -> Tensor:
        """The positions of each item's nearest references."""
        distances = torch.cdist(embeddings, self.embeddings)
        return distances.topk(min(count, len(self.embeddings)), largest=False).indices


def thumbnail_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    scale = min(1.0, _THUMBNAIL_SIDE / max(shape[1:]))
    return (shape[0], *(math.ceil(side * scale) for side in shape[1:]))
