"""Building a detector's ONNX model from the steps of `Served`, in loops that bound its memory."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from onnx import GraphProto, ModelProto

from ..detection.fitted import FittedDetector
from .onnx_graphs import Example, Shape, as_model, chained, in_batches, traced, wired
from .resizing import resize_last_axis
from .served import Served

# The examples' lengths may be any that differ from each other, or the tracer would tie them.
_HEIGHT, _WIDTH, _ROWS, _COLUMNS = 301, 403, 9, 11
_RESIZED_AT_ONCE = 8  # images, which may be far larger than those that a batch is sized for


def model_of(detector: FittedDetector, score: str) -> ModelProto:
    """Return the model that maps raw images or rows to the named `score` and its verdict."""
    served, spec = Served(detector, score), detector.spec.input
    outputs: dict[str, Shape] = {"score": ["n"], "p_value": ["n"]}
    if detector.has_heat:
        outputs["heat"] = ["n", "height", "width"]
    outputs["outlier"] = ["n"]
    verdict = [f"batch_{name}" for name in outputs]

    shape: Shape
    if len(spec.shape) == 1:
        name, shape = "rows", ("n", *spec.shape)
        # Columns that lie far from zero would lose their digits in float32.
        dtype = torch.float64 if spec.reading.offsets else torch.float32
        batch = Example(torch.zeros(2, *spec.shape, dtype=dtype), [0])
        body = wired(traced(served.score_rows, batch, owner=served), ["batch"], verdict)
    else:
        name, shape = "images", ("n", "height", "width", "channels")
        dtype = torch.float32 if spec.reading.levels else torch.uint8
        batch = Example(torch.zeros(2, _HEIGHT, _WIDTH, 3, dtype=dtype), [0, 1, 2, 3])
        if served.tiling:
            photo = Example(batch.tensor[:1], [1, 2, 3])
            body = _tiled_graph(served, photo, served.tiling.stride, verdict)
        else:
            body = _image_graph(served, batch, verdict)
    # A photo's graph takes one, and an image's rounding to int8 must not depend on the others.
    size = 1 if served.tiling or spec.precision == "int8" else spec.batch_size
    graph = in_batches(body, size, {"batch": name}, list(outputs))
    return as_model(graph, batch.tensor, {name: shape} | outputs)


def _image_graph(served: Served, batch: Example, verdict: Sequence[str]) -> GraphProto:
    """Return the graph for a batch of images that are all resized to one shape."""
    lengths, (_, height, width) = ["first_width", "height", "width"], served.spec.shape
    resized = Example(_pixels(2, served.channels, width, height), [0])
    score = traced(served.score_images, batch, resized, owner=served)
    read = chained(
        wired(traced(served.read, batch), ["few"], ["pixels", *lengths]),
        _resized("pixels", lengths, "few_resized", as_pillow=True),
    )
    return chained(
        in_batches(read, _RESIZED_AT_ONCE, {"few": "batch"}, ["resized"]),
        wired(score, ["batch", "resized"], verdict),
    )


def _tiled_graph(served: Served, photo: Example, stride: int, verdict: Sequence[str]) -> GraphProto:
    """Return the graph for one photo that is cut into tiles, at each of the detector's scales."""
    tile = Example(_pixels(1, 3, _ROWS, stride, _COLUMNS, stride), [2, 4])
    place = Example(torch.ones(1, 4, dtype=torch.int64))
    of_tiles = Example(torch.zeros(6, 5, _ROWS, _COLUMNS), [0, 1, 2, 3])
    pixels = Example(_pixels(1, served.channels, _HEIGHT, _WIDTH), [2, 3])
    cut, pose = traced(served.cut, pixels), Example(torch.eye(2, 3))
    stitch = traced(served.stitched, of_tiles, *(Example(torch.arange(n), [0]) for n in (2, 3)))

    sizes = {step: [f"width_{step}", f"height_{step}"] for step in ("read", *served.wanted)}
    lengths = [name for size in sizes.values() for name in size]
    steps = [
        wired(traced(served.read, photo), ["batch"], ["pixels", *lengths]),
        _resized("pixels", sizes["read"], "read", as_pillow=False),
        _aligned(served, pixels),
    ]
    first, wholes = served.scorer.describing[0], {}
    for k, scale in enumerate(served.wanted):  # they ascend, and so do the examples' sizes
        resized, tiles, places, tops, lefts, maps, whole = (
            f"{name}_{scale}"
            for name in ("resized", "tiles", "places", "tops", "lefts", "maps", "whole")
        )
        results = [maps, "descriptions"] if scale == first else [maps]
        of_tile = traced(partial(served.maps_of_tile, scale), tile, place, owner=served)
        of_tile = wired(of_tile, ["tile", "place"], [f"tile_{name}" for name in results])
        steps += [
            _resized("window", sizes[scale], resized, as_pillow=False),
            wired(cut, [resized], [tiles, places, tops, lefts]),
            in_batches(of_tile, 1, {"tile": tiles, "place": places}, results),
            wired(stitch, [maps, tops, lefts], [whole]),
        ]
        example = torch.zeros(served.count_maps(scale), _ROWS + k, _COLUMNS + 2 * k)
        wholes[whole] = Example(example, [1, 2])
    with torch.no_grad():
        _, description = served.maps_of_tile(first, tile.tensor, place.tensor)
    descriptions = Example(description.repeat(7, 1), [0])
    score = traced(served.score_maps, photo, pose, descriptions, *wholes.values(), owner=served)
    return chained(*steps, wired(score, ["batch", "pose", "descriptions", *wholes], verdict))


def _aligned(served: Served, pixels: Example) -> GraphProto:
    graph, outputs = traced(served.aligned, pixels), ["window", "pose"]
    if not (served.tiling and served.tiling.alignment):
        return wired(graph, ["read"], outputs)
    # A loop has its own memory. Without it, OpenVINO loses the first photo that it aligns.
    return in_batches(
        wired(graph, ["one"], ["one_window", "one_pose"]), 1, {"one": "read"}, outputs
    )


def _resized(pixels: str, lengths: Sequence[str], result: str, as_pillow: bool) -> GraphProto:
    """Return a graph that resizes to each of `lengths` in turn: a width, a height and so on."""
    names = [pixels, *(f"{result}_to_{length}" for length in lengths[:-1]), result]
    steps = zip(names[:-1], lengths, names[1:], strict=True)
    return chained(*(wired(_resizing(as_pillow), [old, n], [new]) for old, n, new in steps))


@cache  # it takes seconds, and serves every axis of every detector
def _resizing(as_pillow: bool) -> GraphProto:
    pixels = Example(_pixels(2, 3, _HEIGHT, _WIDTH), [0, 1, 2, 3])
    return traced(partial(resize_last_axis, as_pillow=as_pillow), pixels, Example(torch.tensor(5)))


def _pixels(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.uint8)
