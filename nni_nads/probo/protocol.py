"""The three operations, `inf`, `post` and `gen`, that are all ProBO asks of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .space import Points

Latents = dict[str, Any]
"""Draws of z: arrays whose first axis runs over the draws, in dicts that may be nested."""


@dataclass(frozen=True)
class Data:
    """What has been observed. Lower `y` is better; a maximised metric arrives negated."""

    x: Points
    y: np.ndarray
    """(points,), NaN where a run gave no value."""
    state: np.ndarray
    """(points,) strings: "ok", "failed", or whatever state the run reported."""

    def take(self, rows: np.ndarray) -> "Data":
        return Data(self.x.take(rows), self.y[rows], self.state[rows])

    @property
    def y_or_worst(self) -> np.ndarray:
        """`y` for a model that knows nothing of failure: a failed run is as bad as the worst."""
        return np.where(np.isnan(self.y), np.nanmax(self.y), self.y)


class Posterior(Protocol):
    """A model after inference."""

    def post(self, draws: int, seed: int) -> Latents:
        """Draw the latent variables z. Each draw fixes a whole function of x."""
        ...

    def gen(self, x: Points, z: Latents, seed: int) -> np.ndarray:
        """Draw the outcome at each x under each z: (draws, points), NaN for a run that fails.

        Whatever is random here is drawn once for each z and shared by all x.
        """
        ...


class Model(Protocol):
    """A probabilistic model of the objective, in any language."""

    def inf(self, data: Data, seed: int) -> Posterior:
        """Run inference. At least one of `data.y` is a number."""
        ...


def has_normal_noise(*models: Model) -> bool:
    """Whether all have normal noise, so that none may dismiss a good result as an outlier."""
    return all(getattr(model, "has_normal_noise", False) for model in models)


def map_latents(function: Callable[[np.ndarray], np.ndarray], z: Latents) -> Latents:
    return {
        name: map_latents(function, value) if isinstance(value, dict) else function(value)
        for name, value in z.items()
    }


def split_seed(seed: int, count: int) -> list[int]:
    """Independent seeds for the parts of a model."""
    return np.random.default_rng(seed).integers(2**31, size=count).tolist()


def moments(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and variance over the draws that did not fail; NaN where all did."""
    valid = np.ma.masked_invalid(y)
    return valid.mean(axis=0).filled(np.nan), valid.var(axis=0).filled(np.nan)
