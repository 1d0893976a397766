"""The memory that training will take, worked out on small flows before any large one is built."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .. import hardware
from ..data.source import Shape
from ..detection.spaces import build_flow
from ..errors import NadsError
from ..flow import Flow
from ..settings import Settings
from ..training.memory import activation_bytes, examples_a_step
from .plan import build_space, space_sizes

_WIDTHS = (16, 32, 48)  # weights and activations are quadratics of the width, at most
_MAX_SIDE = 64
_WEIGHT_COPIES = 6  # with gradients, the optimiser's state and the best so far
_INITIAL_BATCH = 16  # examples that pass at once, with no gradients, as a flow starts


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


@contextmanager
def named_if_out_of_memory() -> Iterator[None]:
    """For what no forecast saw coming, such as another program's needs."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_memory and "allocate memory" not in str(error):
            raise
        raise NadsError(
            "The memory ran out. Free some and repeat the command, or start another run with a "
            "lower batch_size, search_batch_size, size or width."
        ) from error


def shallow(settings: Settings, shape: Shape, width: int) -> tuple[Any, Flow]:
    """The space at one step a level, and one of its flows: built anew, since freezing is slow."""
    sizes = {"depth": 1, "width": width}
    space, rng = build_space(settings, shape, **sizes), np.random.RandomState(0)
    architecture = {label: own.random(random_state=rng) for label, own in space.simplify().items()}
    return space, build_flow(settings.space, shape, space_sizes(settings) | sizes, architecture)


def _probe(settings: Settings, shape: Shape, width: int) -> tuple[int, int]:
    """The bytes of the weights of one step of each level, and of one example's activations."""
    space, flow = shallow(settings, shape, width)
    return sum(weight.nbytes for weight in space.parameters()), activation_bytes(flow)
