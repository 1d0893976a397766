"""The whole graph: from a camera's frames or from rows, a few at a time, to the outputs."""

from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from ...detection.readers import PhotoReader
from ..served import LUMA, Served, heat_on
from . import geometry
from .builder import Builder, Value
from .photos import inspected
from .tracing import Argument, traced


def graph_of(served: Served) -> onnx.ModelProto:
    graph, shape, dtype = Builder(), served.reader.shape, _example(served).numpy().dtype
    if len(shape) == 1:
        items = graph.input("rows", dtype, ["n", *shape])
    else:
        items = graph.input("images", dtype, ["n", "height", "width", "channels"])
    count = items.length(0)
    each = count.at_most(served.reader.batch_size)

    def of_batch(turn: Value) -> list[Value]:
        batch = items.take((turn * each + graph.range(each)).at_most(count - 1))
        score, *heat = (_of_rows if len(shape) == 1 else _of_images)(served, batch)
        return [score, _p_values(score, served.calibration.numpy()), *heat]

    def joined(stack: Value, *lengths: Value) -> Value:
        return graph.Slice(graph.Reshape(stack, graph.shape(-1, *lengths)), [0], graph.shape(count))

    score, p_value, *heat = graph.stacked(((count + each - 1) / each).truncated(), of_batch)
    outputs: dict[str, Any] = {
        "score": (joined(score), np.float64, ["n"]),
        "p_value": (joined(p_value), np.float64, ["n"]),
    }
    if heat:
        maps = joined(heat[0], items.length(1), items.length(2))
        outputs["heat"] = (maps, np.float32, ["n", "height", "width"])
    return graph.model(outputs)


def _example(served: Served) -> Tensor:
    """Columns that lie far from zero would lose their digits in float32."""
    return served.example() if served.offsets is None else served.example().double()


def _of_rows(served: Served, rows: Value) -> list[Value]:
    def judged(rows: Tensor) -> list[Tensor]:
        return [served.scorer(served.reader(served.as_read(rows))).scores[served.score]]

    (score,) = traced(judged, served, [Argument(rows, _example(served), [0])])
    graph = rows.graph
    spoilt = graph.ReduceMax(graph.Or(graph.IsNaN(rows), graph.IsInf(rows)).to(np.float32), [1])
    return [graph.Where(graph.Squeeze(spoilt, [1]).to(bool), np.inf, score)]


def _of_images(served: Served, images: Value) -> list[Value]:
    graph, reader = images.graph, served.reader
    size = [images.length(1), images.length(2)]
    images = graph.Slice(images, [0], [3], [3])  # a camera's fourth channel holds nothing
    if served.levels:
        raw = Argument(images, torch.zeros(2, 3, 4, 5), (0, 1, 2, 3))
        (images,) = traced(lambda x: [served.as_read(x)], served, [raw])
    if served.grey and reader.shape[0] == 3:  # for one channel, `_conformed` does it
        images = _grey(images)
    inside = graph.Expand(True, graph.shape(*size))
    if served.region is not None:
        inside = graph.constant(served.region.numpy())
        for axis, length in enumerate(size):
            inside = inside.take((graph.range(length) + 0.5) * inside.length(axis) / length, axis)
        images = graph.Where(inside.column(), images, np.uint8(0))
    canvas = Argument(inside, torch.ones(301, 303, dtype=torch.bool), (0, 1))
    if isinstance(reader, PhotoReader):
        return inspected(served, graph.Squeeze(images, [0]), canvas)

    def judged(items: Tensor, inside: Tensor) -> list[Tensor]:
        found = served.scorer(reader(items))
        heat = [] if found.heat is None else [heat_on(found.heat, inside)]
        return [found.scores[served.score], *heat]

    example = torch.zeros(2, *reader.shape, dtype=torch.uint8)
    return traced(
        judged, served, [Argument(_conformed(images, reader.shape), example, [0]), canvas]
    )


def _grey(images: Value) -> Value:
    graph, colours = images.graph, images.graph.Expand(images, [1, 1, 1, 3]).to(np.float32)
    grey = graph.MatMul(colours, np.array(LUMA, np.float32)[:, None])
    return graph.Add(grey, np.float32(0.5)).to(np.uint8)


def _conformed(images: Value, shape: tuple[int, ...]) -> Value:
    """What `data.pixels.conform` does."""
    graph, (channels, *size), count = images.graph, shape, images.length(0)
    images = _grey(images) if channels == 1 else graph.Expand(images, [1, 1, 1, 3])
    # The whole batch passes as the channels of one image.
    one = graph.Reshape(graph.Transpose(images, perm=[1, 2, 0, 3]), [0, 0, -1])
    one = geometry.resized(one, size, as_pillow=True)
    return graph.Transpose(graph.Reshape(one, graph.shape(*size, count, -1)), perm=[2, 3, 0, 1])


def _p_values(scores: Value, calibration: np.ndarray) -> Value:
    graph = scores.graph
    lower = graph.Less(calibration, scores.column()).to(np.float64)
    p = (1 + len(calibration) - graph.ReduceSum(lower, [1], keepdims=0)) / (1 + len(calibration))
    return graph.Where(scores < np.inf, p, 0.0)
