"""From a source's items to each extractor's features, with one pass of the backbone."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from .. import hardware
from ..backbones.backbone import Backbone, BackboneSpec
from ..data.batches import read_batches, read_whole
from ..data.mismatch import check_colour
from ..data.reading import Reading
from ..data.repeats import digest, items_of
from ..data.source import Shape, Source
from ..errors import NadsError
from ..settings import Precision
from . import StoredExtractor
from .base import as_grid
from .tiling import UNTILED, Size, Tile, Tiling

Wanted = Mapping[int, Sequence[str]]  # the extractors' names at each scale


class InputSpec(BaseModel):
    """How an item is read, and what is extracted from it."""

    shape: Shape  # items are read at this shape; of tiled photos, it is only that of their heat
    tiling: Tiling | None = None  # for photos that keep their own proportions
    extractors: dict[str, StoredExtractor]
    backbone: BackboneSpec | None = None
    precision: Precision = "float32"
    reading: Reading = Reading()

    @property
    def typical_shape(self) -> Shape:
        return (3, *self.tiling.typical) if self.tiling else self.shape

    @property
    def batch_size(self) -> int:
        """About a quarter of a million values, which keeps a batch's activations small."""
        return 1 if self.tiling else max(4, min(256, 2**18 // math.prod(self.shape)))

    def digests(self, source: Source) -> Iterator[bytes | NadsError]:
        """By which each item is known again, or why it cannot be read."""
        if self.tiling is None:
            return (
                x if isinstance(x, NadsError) else digest(x) for x in items_of(source, self.shape)
            )
        return read_whole(source, lambda pixels: digest(check_colour(pixels, source.reading)))


class Features(NamedTuple):
    tile: Tile
    grids: Mapping[str, Tensor]  # (batch, channels, height, width), by the extractor's name


class Batch(NamedTuple):
    """Some items, ready to be scored."""

    indices: range
    features: Iterable[Features]  # computed or loaded tile by tile, to bound the memory
    errors: Mapping[int, str] = {}  # why each unreadable item is so, by its index
    size: Size | None = None  # of a tiled photo as it was taken
    pose: Tensor | None = None  # of a photo whose part was aligned
    without: Sequence[int] = ()  # the groups of training items that densities are to forget
    maps: Sequence[Tensor] = ()  # the members', if they are known already


class Extraction(nn.Module):
    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.spec, self.backbone = spec, None
        if spec.backbone:
            precision, device = hardware.native_precision(spec.precision), hardware.device()
            self.backbone = Backbone.as_recorded(spec.backbone, precision=precision, device=device)

    def forward(self, items: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
        """The grids of a batch of rows, images or tiles."""
        extractors = {name: self.spec.extractors[name] for name in names}
        layers = {name: own.layer for name, own in extractors.items() if own.uses_backbone}
        outputs = self.backbone(items, list(layers.values())) if self.backbone and layers else []
        inputs, tiling = dict(zip(layers, outputs, strict=True)), self.spec.tiling
        items = items.expand(-1, 3, -1, -1) if tiling else items
        grids = {
            name: as_grid(e.extract(inputs.get(name, items))) for name, e in extractors.items()
        }
        for name, extractor in extractors.items():
            if tiling and not extractor.uses_backbone and extractor.form != "vector":
                finer = extractor.shape[1] * tiling.stride // self.spec.shape[1]
                finer //= extractor.positions_a_patch
                grids[name] = F.avg_pool2d(grids[name].float(), max(1, finer))
        return grids

    def batches(self, source: Source, wanted: Wanted) -> Iterator[Batch]:
        spec, source = self.spec, source.as_read(self.spec.reading)
        if (tiling := spec.tiling) is None:
            for indices, items, errors in read_batches(source, spec.shape, spec.batch_size):
                yield Batch(indices, self.features([(UNTILED, items)], wanted), errors)
            return
        photos = read_whole(source, lambda pixels: tiling.read(check_colour(pixels, spec.reading)))
        for index, photo in enumerate(photos):
            errors = {}
            if isinstance(photo, NadsError):
                errors[index], photo = str(photo), tiling.read(np.zeros((2, 2, 1), np.uint8))
            tiles = [own for s in wanted for own in tiling.cut(photo.batch(), photo.size, s)]
            features = self.features(tiles, wanted)
            yield Batch(range(index, index + 1), features, errors, photo.size, photo.pose)

    def features(self, tiles: Iterable[tuple[Tile, Tensor]], wanted: Wanted) -> Iterator[Features]:
        for tile, items in tiles:
            yield Features(tile, self(items.to(hardware.device()), wanted[tile.scale]))
