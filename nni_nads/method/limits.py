"""Refusing flows that cannot work, in shape or in memory, before any large one is built."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..common import hardware
from ..data.source import Shape
from ..errors import NadsError
from ..extractors import Extractor
from ..flow import Flow
from ..flow.spaces import FlowSpec
from ..settings import Settings
from ..training.memory import activation_bytes, examples_a_step
from .plan import build_space, space_class, space_sizes

_FLAG_OF_FORM = {"image": "--features none", "map": "--views map", "vector": "--views vector"}
_WIDTHS = (16, 32, 48)  # weights and activations are quadratics of the width, at most
_MAX_SIDE = 64
_WEIGHT_COPIES = 6  # with gradients, the optimiser's state and the best so far
_INITIAL_BATCH = 16  # examples that pass at once, with no gradients, as a flow starts


def check_flows(flows: Mapping[str, Settings], extractors: Mapping[str, Extractor]) -> None:
    """Refuse a space that cannot model its extractor's features, or cannot fit in memory."""
    for name, extractor in extractors.items():
        settings, shape = flows[name], extractor.shape
        takes = getattr(space_class(settings), "takes", Flow.takes)
        refusal = f"The space {settings.space!r} does not fit the extractor {name!r}"
        if extractor.form not in takes:
            raise NadsError(
                f"{refusal}, since it takes no {extractor.form}. Leave `space` out, or model only "
                f"what it takes, with {' or '.join(_FLAG_OF_FORM[form] for form in takes)}."
            )
        try:
            check_memory(settings, shape)
            with torch.no_grad():
                _shallow(settings, shape, settings.width)[1](torch.full((2, *shape), 0.5))
        except NadsError:
            raise
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise NadsError(f"{refusal}, whose shape is {shape}: {error}") from error


def check_memory(settings: Settings, shape: Shape) -> None:
    """Refuse settings that cannot fit, and name the one to lower."""
    sides = [min(side, max(_MAX_SIDE, 2**settings.levels)) for side in shape[1:]]
    probes = [_probe(settings, (shape[0], *sides), width) for width in _WIDTHS]
    weights, activations = np.polyval(np.polyfit(_WIDTHS, probes, 2), settings.width).clip(0)
    activations *= math.prod(shape[1:]) / math.prod(sides)

    is_searched = settings.strategy != "uniform"
    batches = {
        "batch_size": settings.batch_size,
        "search_batch_size": is_searched * examples_a_step(settings, settings.search_batch_size),
    }
    stored_steps = settings.depth if settings.recompute is False else 1
    for_weights = _WEIGHT_COPIES * settings.depth * weights
    for_batch = activations * max(_INITIAL_BATCH / 4, stored_steps * max(batches.values()))
    if (needed := for_weights + for_batch) > (room := hardware.memory()):
        batch = max(batches, key=batches.__getitem__)
        keys = ["width", "depth"] if for_weights > room / 2 else [batch, "size", "width"]
        raise NadsError(
            f"Training would take about {needed / 2**30:,.1f} GiB of memory, and "
            f"{room / 2**30:,.1f} GiB can be had. Lower {' or '.join(keys)}."
        )


def _shallow(settings: Settings, shape: Shape, width: int) -> tuple[Any, Flow]:
    """Return the space with one step a level, and one random flow of it."""
    sizes = {"depth": 1, "width": width}
    space, rng = build_space(settings, shape, **sizes), np.random.RandomState(0)
    architecture = {
        label: choice.random(random_state=rng) for label, choice in space.simplify().items()
    }
    spec = FlowSpec(
        space=settings.space, sizes=space_sizes(settings) | sizes, architecture=architecture
    )
    return space, spec.build(shape)


def _probe(settings: Settings, shape: Shape, width: int) -> tuple[int, int]:
    """Return the bytes of a one-step space's weights, and of one example's activations."""
    space, flow = _shallow(settings, shape, width)
    return sum(weight.nbytes for weight in space.parameters()), activation_bytes(flow)
