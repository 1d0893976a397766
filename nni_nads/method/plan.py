"""What a fit of flows decides before it starts."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..data.source import Shape
from ..extractors.extraction import InputSpec
from ..flow.spaces import find_space
from ..run.plan import Plan
from ..settings import Settings


class FlowPlan(Plan):
    """The settings of each ensemble of flows, and the three splits of the normal items.

    Each split is in random order, and no group of near duplicates is divided between two.
    """

    input: InputSpec
    flows: dict[str, Settings]  # by the name of each extractor that gets an ensemble of flows
    validation: list[int]  # which stop the training and scale the scores
    calibration: list[int]  # which set the threshold, and nothing else
    calibration_keys: list[int] = []
    reads_latents: bool = True  # in `typicality` on pixels; runs up to format 3 did not


def space_sizes(settings: Settings) -> dict[str, Any]:
    """Return the keyword arguments of the settings' space."""
    keys = {"levels", "depth", "width"}
    if settings.extra_operations:  # a user's own space need not take them
        keys.add("extra_operations")
    return settings.model_dump(include=keys)


def space_class(settings: Settings) -> Callable[..., Any]:
    import_module("..search.host", __package__)  # before any space imports NNI, which is loud
    return find_space(settings.space)


def build_space(settings: Settings, shape: Shape, **sizes: int) -> Any:
    return space_class(settings)(shape, **space_sizes(settings) | sizes)
