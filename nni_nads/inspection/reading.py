"""Reading photos in their own proportions, and extracting their features tile by tile."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..common import hardware
from ..data.batches import read_whole, spans
from ..data.groups import Summary
from ..data.mismatch import check_colour
from ..data.source import Shape, Source
from ..errors import NadsError
from ..extractors.extraction import Extraction, InputSpec
from .tiling import UNTILED, Photo, Size, Tile, Tiling

Wanted = Mapping[int, Sequence[str]]  # the names of the extractors to run at each scale

_GPU_PATCHES, _GPU_PHOTOS = 2**15, 32  # the most of a batch


class Features(NamedTuple):
    """The features of one tile. A batch of rows or small images is a single tile."""

    tile: Tile
    grids: Mapping[str, Tensor]  # (batch, channels, height, width), by the extractor's name


class Batch(NamedTuple):
    """Some photos of one size, or rows or small images, ready to be scored."""

    indices: range
    features: Iterable[Features]  # computed or loaded tile by tile, to bound the memory
    errors: Mapping[int, str] = {}  # why each unreadable item is so, by its index
    size: Size | None = None  # of the photos as they were taken
    poses: Sequence[Tensor] = ()  # of each photo, if its part was aligned
    without: Sequence[int] = ()  # the groups of training photos that the members must forget
    maps: Sequence[Tensor] = ()  # each member's anomaly map, if those are known already

    @classmethod
    def of_items(
        cls, indices: range, grids: Mapping[str, Tensor], errors: Mapping[int, str] | None = None
    ) -> Self:
        return cls(indices, [Features(UNTILED, grids)], errors or {})


class PhotoInput(InputSpec):
    """How photos are read: resized and cut as `tiling` says. `shape` is that of their heat maps."""

    tiling: Tiling

    @property
    def typical_shape(self) -> Shape:
        return (3, *self.tiling.typical)

    @property
    def batch_size(self) -> int:
        """One photo keeps a CPU busy, and a GPU needs many."""
        if hardware.device().type == "cpu":
            return 1
        patches = self.tiling.patches(self.tiling.typical, self.tiling.finest)
        return max(1, min(_GPU_PHOTOS, _GPU_PATCHES // patches))

    def summaries(self, source: Source) -> Iterator[Summary | NadsError]:
        return read_whole(
            source.as_read(self.reading),
            lambda pixels: Summary.of_photo(check_colour(pixels, self.reading)),
        )

    def photos(self, source: Source) -> Iterator[Photo | NadsError]:
        """Yield each photo, shrunk and aligned, or why it cannot be read."""
        return read_whole(
            source.as_read(self.reading),
            lambda pixels: self.tiling.read(check_colour(pixels, self.reading)),
        )


class PhotoExtraction(Extraction):
    """Runs the extractors on each tile of a photo."""

    spec: PhotoInput

    def forward(self, items: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
        """Return the tiles' features. A grid that is finer than the patches is averaged to them."""
        grids = super().forward(items, names)
        for name, grid in grids.items():
            extractor = self.spec.extractors[name]
            if not extractor.uses_backbone and extractor.form != "vector":
                finer = extractor.shape[1] * self.spec.tiling.stride // self.spec.shape[1]
                side = max(1, finer // extractor.positions_a_patch)
                grids[name] = extractor.pooled(grid.float(), side)
        return grids

    def batches(self, source: Source, wanted: Wanted, most: int = 1) -> Iterator[Batch]:
        """Yield up to `most` photos of one size at a time. A blank stands in for a damaged one."""
        read = self.spec.photos(source)
        for span in spans(len(source), most):
            for _, alike in groupby(zip(span, read, strict=False), _sizes):
                yield self._batch(dict(alike), wanted)

    def _batch(self, found: Mapping[int, Photo | NadsError], wanted: Wanted) -> Batch:
        tiling, blank = self.spec.tiling, np.zeros((2, 2, 1), np.uint8)
        errors = {index: str(x) for index, x in found.items() if isinstance(x, NadsError)}
        photos = [x if isinstance(x, Photo) else tiling.read(blank) for x in found.values()]
        images, size = torch.cat([photo.batch() for photo in photos]), photos[0].size
        tiles = [cut for scale in wanted for cut in tiling.cut(images, size, scale)]
        features = (
            Features(tile, self(pixels.to(hardware.device()), wanted[tile.scale]))
            for tile, pixels in tiles
        )
        poses = [photo.pose for photo in photos if photo.pose is not None]
        return Batch(range(min(found), 1 + max(found)), features, errors, size, poses)

    def _pixels(self, items: Tensor) -> Tensor:
        return items.expand(-1, 3, -1, -1)


def _sizes(numbered: tuple[int, Photo | NadsError]) -> object:
    _, photo = numbered
    return isinstance(photo, Photo) and (photo.size, photo.pixels.shape)
