"""A small copy of the image itself: the paper's view."""

import math
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from .. import presets
from ..data.source import Shape
from ..flow.quantisation import bits_per_dimension, dequantise
from ..settings import Preset
from .base import MapView, Noise, Scene


class Pixels(MapView):
    bits: int = Field(default=8, ge=1, le=8)  # the depth that they are cut to
    compared_side: int = 16  # of the copy by which the nearest normal images are found

    form = "image"
    recipes = presets.PIXELS
    dtype = "uint8"
    overfits = False

    @classmethod
    def plan(cls, scene: Scene) -> Self:
        small = small_size(scene.native[1:], scene.settings.preset)
        size = scene.shape[1:] if scene.backbone is None else small
        return cls(shape=(scene.shape[0], *size), bits=scene.settings.bits)

    def extract(self, items: Tensor) -> Tensor:
        if items.shape[2:] == self.shape[1:]:
            return items
        smooth = F.interpolate(items.float(), self.shape[1:], mode="bilinear", antialias=True)
        return smooth.round().to(torch.uint8)

    @property
    def default_scores(self) -> tuple[str, ...]:
        return ("typicality", "likelihood")

    def recipe_limits(self) -> dict[str, int]:
        return {"levels": max(1, int(math.log2(min(self.shape[1:]))) - 1)}

    def continuous(self, examples: Tensor, uniform: Tensor) -> Tensor:
        return dequantise(examples, uniform, self.bits)

    def training_noise(self, sample: Callable[[], Tensor]) -> Noise:
        return self._dequantised

    def bits_per_dim(self, log_density: float) -> float:
        return bits_per_dimension(log_density, math.prod(self.shape), self.bits)

    def embed(self, examples: Tensor) -> Tensor:
        height, width = (min(self.compared_side, side) for side in self.shape[1:])
        return F.adaptive_avg_pool2d(examples.float(), (height, width)).flatten(1)

    def _dequantised(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        return self.continuous(pixels, torch.rand(pixels.shape, generator=generator))


def small_size(size: Shape, preset: Preset) -> Shape:
    """The paper's square; or at most the area of the preset's, in about the same proportions."""
    side = presets.PIXEL_SIDE[preset]
    if preset == "paper":
        return (side, side)
    scale = side / math.sqrt(size[0] * size[1])
    return size if scale >= 1 else tuple(max(4, 4 * round(s * scale / 4)) for s in size)
