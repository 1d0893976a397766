"""A backbone's features of each patch of a photo, tile by tile."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..backbones.network import Layer
from .features import equal_length
from .optics import Optics, Size, Tile


class Look(NamedTuple):
    tile: Tile
    features: Mapping[str, Tensor]  # (batch, channels, height, width), by the layer's name


Looks = Iterable[Look]  # all of a photo's; computed or loaded one by one, to bound the memory


class PatchObserver(nn.Module):
    def __init__(self, backbone: Backbone, optics: Optics, layers: Mapping[str, Layer]) -> None:
        super().__init__()
        self.backbone, self.optics, self.layers = backbone, optics, layers

    def features(self, pixels: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        maps = self.backbone(pixels, [self.layers[name] for name in names])
        return dict(zip(names, map(equal_length, maps), strict=True))

    def forward(
        self, images: Tensor, size: Size, wanted: Mapping[int, Sequence[str]]
    ) -> Iterator[Look]:
        """The layers that are `wanted` at each scale. One pass of the backbone gives them all."""
        for scale, names in wanted.items():
            for tile, pixels in self.optics.cut(images, size, scale):
                yield Look(tile, self.features(pixels, names))
