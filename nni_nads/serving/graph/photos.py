"""From one photo to its score and heat, for a detector of the search for defects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...detection.inspector import Inspector, bounded
from ...detection.readers import PhotoReader
from ...detection.spec import PHOTO
from ...views.optics import Tile
from ..served import Served, heat_on
from . import geometry
from .builder import Value
from .tracing import Argument, traced

_ROWS, _COLUMNS = 9, 11  # of the examples: any numbers that nothing else equals


class _Span(NamedTuple):
    """Stands for a `Span` whose numbers are not known yet."""

    start: Tensor
    length: int
    whole: Tensor


def inspected(served: Served, image: Value, inside: Argument) -> list[Value]:
    """Of uint8 `(H, W, C)`."""
    reader, inspector = served.reader, served.scorer.inspector
    assert isinstance(reader, PhotoReader) and inspector is not None
    size, optics = [image.length(0), image.length(1)], reader.optics
    image = geometry.resized(image, geometry.read_size(optics, size))
    maps = []
    for k, scale in enumerate(reader.wanted):  # they ascend, and so do the examples' sizes
        grid = geometry.grid(optics, size, scale)
        pixels = geometry.resized(image, [optics.cell * count for count in grid])
        stitched = _maps(served, inspector, scale, pixels, geometry.spans(optics, grid))
        count = sum(member.scale == scale for member in inspector.spec.members)
        maps.append(Argument(stitched, torch.rand(count, _ROWS + k, _COLUMNS + 2 * k), (1, 2)))

    def judged(inside: Tensor, *by_scale: Tensor) -> tuple[Tensor, Tensor]:
        left = {s: iter(own.split(1)) for s, own in zip(reader.wanted, by_scale, strict=True)}
        own = [next(left[member.scale]) for member, _ in inspector.lookers]
        evidence = {PHOTO: inspector.judged(own)}
        heat = served.scorer.heat(evidence)
        assert heat is not None
        return served.scorer.joined(evidence)[served.score], heat_on(heat, inside)

    copies = len(inspector.lookers) // len(inspector.spec.members)
    maps = [own._replace(example=own.example.repeat(copies, 1, 1)) for own in maps]
    return traced(judged, served, [inside, *maps])


def _maps(
    served: Served, inspector: Inspector, scale: int, pixels: Value, axes: Sequence[geometry.Spans]
) -> Value:
    """`(densities at this scale, rows, columns)`, from one tile at a time."""
    reader: Any = served.reader
    graph, cell, (down, across) = pixels.graph, reader.optics.cell, axes

    def surprises(cells: Tensor, place: Tensor) -> list[Tensor]:
        rows, columns = cells.shape[1], cells.shape[3]
        spans: Any = [_Span(place[0], rows, place[1]), _Span(place[2], columns, place[3])]
        images = cells.reshape(1, 3, rows * cell, columns * cell)
        features = reader.observer.features(images, reader.wanted[scale])
        own = [
            density(features[member.layer], Tile(scale, *spans))
            for member, density in inspector.lookers
            if member.scale == scale
        ]
        return [bounded(torch.cat(own))]

    def of_tile(k: Value) -> list[Value]:
        row = (k / across.starts.length(0)).truncated()
        top, left = down.starts.take(row), across.starts.take(k - row * across.starts.length(0))
        ends = graph.shape(cell * (top + down.length), cell * (left + across.length))
        tile = graph.Slice(pixels, graph.shape(cell * top, cell * left), ends, [0, 1])
        tile = graph.Expand(graph.Transpose(tile, perm=[2, 0, 1]), [3, 1, 1])
        # Cut into cells, it tells the tracer that its sides are whole numbers of those.
        cells = graph.Reshape(tile, graph.shape(3, down.length, cell, across.length, cell))
        place = graph.shape(top, down.whole, left, across.whole).to(np.float32)
        example = torch.zeros(3, _ROWS, cell, _COLUMNS, cell, dtype=torch.uint8)
        arguments = [Argument(cells, example, (1, 3)), Argument(place, torch.ones(4))]
        return traced(surprises, served, arguments)

    rows, columns = down.starts.length(0), across.starts.length(0)
    (tiles,) = graph.stacked(rows * columns, of_tile)
    tiles = graph.Reshape(tiles, graph.shape(rows, columns, -1, down.length, across.length))
    end_to_end = graph.shape(-1, rows * down.length, columns * across.length)
    laid = graph.Reshape(graph.Transpose(tiles, perm=[2, 0, 3, 1, 4]), end_to_end)
    return laid.take(down.kept, 1).take(across.kept, 2)
