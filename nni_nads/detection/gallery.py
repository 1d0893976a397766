"""Normal items that a detector keeps, so that it can show what a new one resembles."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import View

MAX_REFERENCES = 2000
MAX_SUSPECTS = 24
_THUMBNAIL_SIDE = 48
_POOLED_SIDE = 16
_NEIGHBOURS = 5


class Gallery(NamedTuple):
    embeddings: Tensor  # of the references
    references: Tensor  # uint8 thumbnails; empty for rows of numbers
    suspects: Tensor


def embed(views: dict[View, Tensor]) -> Tensor:
    """The space in which nearness is measured: the vector, or else coarse pixels."""
    if "vector" in views:
        return views["vector"].float()
    pixels = views["pixels"].float()
    height, width = (min(_POOLED_SIDE, side) for side in pixels.shape[2:])
    return F.adaptive_avg_pool2d(pixels, (height, width)).flatten(1)


def isolation(views: dict[View, Tensor], references: Tensor) -> Tensor:
    """The mean distance to the nearest references, less the very nearest: it may be the item."""
    distances = torch.cdist(embed(views), references)
    return distances.topk(1 + _NEIGHBOURS, largest=False).values[:, 1:].mean(1)


def thumbnail_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    scale = min(1.0, _THUMBNAIL_SIDE / max(shape[1:]))
    return (shape[0], *(math.ceil(side * scale) for side in shape[1:]))
