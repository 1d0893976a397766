"""Normal items that a detector keeps, so that it can show what a new one resembles."""

import io
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.pixels import as_pil

MAX_REFERENCES = 2000
MAX_SUSPECTS = 24
QUANTILES = torch.linspace(0.05, 0.9, 18, dtype=torch.float64)
_SHARP_SIDE = 96  # smaller images keep their every pixel


class Gallery(NamedTuple):
    embeddings: Tensor  # of the references
    references: Tensor  # see `packed`; format 1 kept uint8 thumbnails; empty for rows of numbers
    suspects: Tensor
    suspect_heat: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: own for name, own in self._asdict().items() if own is not None}

    def nearest(self, embeddings: Tensor, count: int) -> Tensor:
        """The positions of each item's nearest references."""
        distances = torch.cdist(embeddings, self.embeddings)
        return distances.topk(min(count, len(self.embeddings)), largest=False).indices

    def neighbour_distances(self) -> list[float]:
        """The `QUANTILES` of each reference's distance to its nearest."""
        nearest = torch.cdist(self.embeddings, self.embeddings).fill_diagonal_(math.inf).amin(1)
        return nearest.double().quantile(QUANTILES).tolist()


def picture(pixels: np.ndarray, side: int) -> bytes:
    """An image file of uint8 `(H, W, C)`, in its own proportions and at most `side` a side."""
    image, content = as_pil(pixels), io.BytesIO()
    is_small = max(image.size) <= min(side, _SHARP_SIDE)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    image.save(content, "png" if is_small else "jpeg", quality=80)
    return content.getvalue()


def packed(files: Sequence[bytes]) -> Tensor:
    """As one row of bytes: how many there are, where each ends, and then they."""
    header = np.array([len(files), *accumulate(map(len, files))], "<i8")
    return torch.frombuffer(bytearray(header.tobytes() + b"".join(files)), dtype=torch.uint8)


def unpacked(pictures: Tensor) -> list[bytes]:
    if pictures.ndim == 4 or not len(pictures):
        return [picture(own.permute(1, 2, 0).numpy(), _SHARP_SIDE) for own in pictures]
    content = pictures.numpy().tobytes()
    count = int.from_bytes(content[:8], "little")
    ends = 8 * (count + 1) + np.append(0, np.frombuffer(content, "<i8", count, 8))
    return [content[start:end] for start, end in pairwise(ends.tolist())]


def picture_side(count: int) -> int:
    """So that `count` pictures take a few megabytes."""
    return min(512, round(6000 / math.sqrt(count)))
