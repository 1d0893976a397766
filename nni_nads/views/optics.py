"""How a photo is looked at: in its own proportions, at several scales, and in tiles if large.

A scale is the side, in pixels, of a square as large as the typical photo after resizing.
"""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor

Size = tuple[int, int]

MAX_ELONGATION = 8  # of a side, over that of the square


class Photo(NamedTuple):
    pixels: np.ndarray  # uint8 (H, W, C), and no larger than the finest scale needs
    size: Size  # as it was taken

    def batch(self) -> Tensor:
        return torch.from_numpy(self.pixels.copy())[None].permute(0, 3, 1, 2)


class Span(NamedTuple):
    """Positions along one axis of a photo's grid."""

    seen: range
    kept: range  # neighbouring tiles overlap, and each keeps the part nearer its own middle
    whole: int

    @property
    def start(self) -> int:
        return self.seen.start

    @property
    def length(self) -> int:
        return len(self.seen)

    @property
    def kept_of_seen(self) -> slice:
        return slice(self.kept.start - self.seen.start, self.kept.stop - self.seen.start)


class Tile(NamedTuple):
    scale: int
    rows: Span
    columns: Span


class Optics(BaseModel, frozen=True):
    """Photos within `sides` share one zoom, so that a pixel stays the same length on the part.

    Any other is first brought to the nearer end, so a copy at another resolution scores alike.
    """

    typical: tuple[PositiveInt, PositiveInt]  # height and width
    sides: tuple[PositiveFloat, PositiveFloat]
    finest: PositiveInt  # the scale to which larger photos shrink as they are read
    cell: PositiveInt  # the pixels that a position covers after resizing, along each axis
    max_untiled: PositiveInt = 48  # a grid of more than this squared is tiled
    tile: PositiveInt = 32
    overlap: int = 4

    def pixels_a_position(self, scale: int) -> float:
        """Of a typical photo as it was taken."""
        return self.cell * side_of(self.typical) / scale

    def grid(self, size: Size, scale: int) -> Size:
        held = min(max(side_of(size), self.sides[0]), self.sides[1])
        positions = held / self.pixels_a_position(scale)
        height, width = (min(side / side_of(size), MAX_ELONGATION) * positions for side in size)
        return max(2, round(height)), max(2, round(width))

    def read_size(self, size: Size) -> Size:
        height, width = (self.cell * count for count in self.grid(size, self.finest))
        return (height, width) if height * width < size[0] * size[1] else size

    def read(self, pixels: np.ndarray) -> Photo:
        photo = Photo(pixels, pixels.shape[:2])
        shrunk = resized(photo.batch(), self.read_size(photo.size))
        return photo._replace(pixels=shrunk[0].permute(1, 2, 0).numpy())

    def tiles(self, size: Size, scale: int) -> list[Tile]:
        grid = self.grid(size, scale)
        if math.prod(grid) <= self.max_untiled**2:
            return [Tile(scale, *(Span(range(n), range(n), n) for n in grid))]
        return [Tile(scale, *spans) for spans in product(*map(self._spans, grid))]

    def cut(self, images: Tensor, size: Size, scale: int) -> Iterator[tuple[Tile, Tensor]]:
        """The tiles of uint8 photos `(n, C, H, W)` that were all taken at `size`."""
        cell, (rows, columns) = self.cell, self.grid(size, scale)
        images = resized(images, (cell * rows, cell * columns))
        for tile in self.tiles(size, scale):
            down, across = (slice(cell * s.seen.start, cell * s.seen.stop) for s in tile[1:])
            yield tile, images[:, :, down, across]

    def _spans(self, whole: int) -> list[Span]:
        length = min(whole, self.tile)
        count = 1 + math.ceil((whole - length) / (self.tile - self.overlap))
        starts = np.linspace(0, whole - length, count).round().astype(int).tolist()
        seams = [0, *((a + length + b) // 2 for a, b in pairwise(starts)), whole]
        return [
            Span(range(start, start + length), range(*ends), whole)
            for start, ends in zip(starts, pairwise(seams), strict=True)
        ]


def side_of(size: Size) -> float:
    return math.sqrt(size[0] * size[1])


def resized(images: Tensor, size: Size) -> Tensor:
    """In uint8 throughout, since a large photo would take four times the memory as floats."""
    return F.interpolate(images, size, mode="bicubic", antialias=True)
