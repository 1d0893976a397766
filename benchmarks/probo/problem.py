"""What a benchmark problem is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Parameters = dict[str, Any]


def as_it_is(parameters: Parameters, clean: float, rng: np.random.Generator) -> Any:
    return clean


@dataclass(frozen=True)
class Problem:
    space: dict[str, Any]
    clean: Callable[[Parameters], float]
    """The true value, by which every method is judged; NaN where a run fails."""
    optimum: float = 0.0
    evaluations: int = 60
    report: Callable[[Parameters, float, np.random.Generator], Any] = as_it_is
    """What the optimiser is told."""
    peers: tuple[str, ...] = ()
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """ProBO's options, by the name of the row."""
    context: Callable[[int, np.random.Generator], Parameters] | None = None
    score: Callable[[np.ndarray], float] = np.min
    """From the regrets of the evaluations so far to the figure that is reported."""


def uniform(**ranges: tuple[float, float]) -> dict[str, Any]:
    return {name: {"_type": "uniform", "_value": list(ends)} for name, ends in ranges.items()}
