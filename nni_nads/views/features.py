"""What a pretrained backbone sees: one vector for the image, and a map of its patches."""

import math
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from ..backbones.network import Layer
from .base import MapView, Scene, VectorView

_PIXELS_A_POSITION = 8
_MIN_POSITIONS = 64  # a coarser map shows no small defects, and only adds noise


def equal_length(features: Tensor) -> Tensor:
    """A feature's direction says what is seen; its length says little."""
    return F.normalize(features, dim=1) * features.shape[1] ** 0.5


class BackboneVector(VectorView):
    normalised: bool = True

    uses_backbone = True

    @classmethod
    def plan(cls, scene: Scene) -> Self:
        assert scene.backbone is not None
        (vector,) = scene.backbone(scene.blank(), [None])
        return cls(shape=vector.shape[1:])

    def extract(self, items: Tensor) -> Tensor:
        return equal_length(items) if self.normalised else items


class BackboneMap(MapView):
    depth: float = 5 / 12  # later blocks know the object, but not its surface
    stride: int = 16
    normalised: bool = True

    dtype = "float16"
    uses_backbone = True

    @classmethod
    def plan(cls, scene: Scene) -> Self:
        assert scene.backbone is not None
        (feature_map,) = scene.backbone(scene.blank(), [cls().layer])
        channels, *grid = feature_map.shape[1:]
        if scene.settings.size is None:  # enlarging small images gives the map no finer detail
            grid = [
                min(count, max(4, side // _PIXELS_A_POSITION))
                for count, side in zip(grid, scene.native[1:], strict=True)
            ]
        return cls(shape=(channels, *grid))

    @property
    def layer(self) -> Layer:
        return Layer(self.depth, self.stride)

    def extract(self, items: Tensor) -> Tensor:
        pooled = F.adaptive_avg_pool2d(items, (self.shape[1], self.shape[2]))
        return equal_length(pooled) if self.normalised else pooled

    @property
    def default_scores(self) -> tuple[str, ...]:
        return ("local",) if math.prod(self.shape[1:]) >= _MIN_POSITIONS else ()
