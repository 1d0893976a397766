"""`Optics` and bicubic resizing, for a photo whose size is known only when the graph runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...views.optics import MAX_ELONGATION, Optics
from .builder import Value

_MOST_BITS = 22


def resized(image: Value, size: Sequence[Any], as_pillow: bool = False) -> Value:
    """Of uint8 `(H, W, C)`, to the last bit as torch or Pillow does it: across, and then down.

    ONNX's own `Resize` is a grey level off here and there, to which a flow on pixels is not blind.
    """
    graph = image.graph
    height, width = (graph.constant(length).to(np.float64) for length in size)
    if as_pillow:  # which goes down first, where that saves much work
        saved = (2 * (image.length(1) - width)).at_least(0) < image.length(0) - height
        image = _resampled(image, graph.Where(saved, height, image.length(0)), as_pillow)
    for length in (width, height):
        image = _resampled(graph.Transpose(image, perm=[1, 0, 2]), length, as_pillow)
    return image


def _resampled(image: Value, length: Value, as_pillow: bool) -> Value:
    """Along the first axis. Both libraries round the weights to whole numbers of a small unit."""
    graph, old = image.graph, image.length(0)
    ratio = old / length
    stretch, centres = ratio.at_least(1), ratio * (graph.range(length) + 0.5)
    first = (centres - 2 * stretch + 0.5).truncated().at_least(0)
    end = (centres + 2 * stretch + 0.5).truncated().at_most(old)
    taps = graph.ReduceMax(end - first, keepdims=0)
    places = graph.range(taps).column() + first
    weights = _cubic(graph.Abs((places - centres + 0.5) / stretch)) * (places < end).to(np.float64)
    weights = weights / graph.ReduceSum(weights, [0])

    bits = graph.constant(float(_MOST_BITS))
    if not as_pillow:  # torch takes as many as leave the largest weight within 15
        doubled = graph.ReduceMax(weights, keepdims=0) * 2.0 ** np.arange(1, 1 + _MOST_BITS)
        bits = graph.ReduceSum((doubled + 0.5 < 2**15).to(np.float64), keepdims=0)
    one = graph.Pow(2.0, bits)
    weights = (weights * one + 0.5 * graph.Sign(weights)).to(np.int32).column().column()

    def term(tap: Value) -> Value:
        return image.take(places.take(tap).at_most(old - 1)).to(np.int32) * weights.take(tap)

    shape = graph.shape(length, image.length(1), image.length(2))
    total = graph.summed(taps, graph.Expand((one / 2).to(np.int32), shape), term)
    return graph.Clip(total / one.to(np.int32), np.int32(0), np.int32(255)).to(np.uint8)


def _cubic(x: Value) -> Value:
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return x.graph.Where(x < 1, near, far * (x < 2).to(np.float64))


def grid(optics: Optics, size: Sequence[Value], scale: int) -> list[Value]:
    graph = size[0].graph
    side = graph.Sqrt(size[0] * size[1])
    held = side.at_least(optics.sides[0]).at_most(optics.sides[1])
    positions = held / optics.pixels_a_position(scale)
    return [graph.Round((n / side).at_most(MAX_ELONGATION) * positions).at_least(2) for n in size]


def read_size(optics: Optics, size: Sequence[Value]) -> list[Value]:
    shrunk = [optics.cell * count for count in grid(optics, size, optics.finest)]
    is_smaller = shrunk[0] * shrunk[1] < size[0] * size[1]
    return [a.graph.Where(is_smaller, a, b) for a, b in zip(shrunk, size, strict=True)]


class Spans(NamedTuple):
    """The tiles along one axis."""

    whole: Value
    length: Value
    starts: Value
    kept: Value  # for each position of the whole, its place among the tiles laid end to end


def spans(optics: Optics, wholes: Sequence[Value]) -> list[Spans]:
    graph, is_untiled = wholes[0].graph, wholes[0] * wholes[1] < optics.max_untiled**2 + 1
    axes = []
    for whole in wholes:
        length = graph.Where(is_untiled, whole, whole.at_most(optics.tile))
        stride = optics.tile - optics.overlap
        gaps = ((whole - length + stride - 1) / stride).truncated()
        step = (whole - length) / gaps.at_least(1)
        starts = graph.Round(graph.range(gaps + 1) * step)
        pairs = graph.range(gaps)
        seams = ((starts.take(pairs) + length + starts.take(pairs + 1)) / 2).truncated()
        places = graph.range(whole)
        owners = graph.ReduceSum((seams < places.column() + 1).to(np.float64), [1], keepdims=0)
        axes.append(Spans(whole, length, starts, owners * length + places - starts.take(owners)))
    return axes
