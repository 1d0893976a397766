"""Extracts a downsized copy of the image itself, which is what the paper's flows model."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ..data.source import Shape
from ..flow.base import Form
from ..run import presets
from ..settings import Preset
from .base import Extractor, Preview


class Pixels(Extractor):
    bits: int = Field(default=8, ge=1, le=8)  # the depth that a flow cuts them to
    compared_side: int = 16  # of the copy by which the nearest normal images are found

    dtype = "uint8"

    @classmethod
    def plan(cls, preview: Preview, **fields: Any) -> Self:
        small = small_size(preview.native[1:], preview.settings.preset)
        size = preview.shape[1:] if preview.backbone is None else small
        return cls(shape=(preview.shape[0], *size), bits=preview.settings.bits, **fields)

    def extract(self, items: Tensor) -> Tensor:
        if items.shape[2:] == self.shape[1:]:
            return items
        smooth = F.interpolate(items.float(), self.shape[1:], mode="bilinear", antialias=True)
        return smooth.round().to(torch.uint8)

    @property
    def form(self) -> Form:
        return "image"

    @property
    def bit_depth(self) -> int:
        return self.bits

    @property
    def default_scores(self) -> tuple[str, ...]:
        return ("typicality", "likelihood", "local")

    def embed(self, grid: Tensor) -> Tensor:
        height, width = (min(self.compared_side, side) for side in self.shape[1:])
        return F.adaptive_avg_pool2d(grid.float(), (height, width)).flatten(1)


def small_size(size: Shape, preset: Preset) -> Shape:
    """Return the size at which pixels are modelled, for images of the given `size`.

    The `paper` preset uses a fixed square. The others limit the area and keep the aspect ratio.
    """
    side = presets.PIXEL_SIDE[preset]
    if preset == "paper":
        return (side, side)
    scale = side / math.sqrt(size[0] * size[1])
    return size if scale >= 1 else tuple(max(4, 4 * round(s * scale / 4)) for s in size)
