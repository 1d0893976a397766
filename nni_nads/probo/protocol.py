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
    """The observations that a model is fitted to. Lower `y` is better.

    Attributes:
        x: The evaluated `Points`.
        y: Their values, of shape (points,), with NaN where a run gave none. A metric that is
            maximised arrives negated.
        state: Strings of shape (points,): "ok", "failed", or whatever state the run reported.
        is_for_search: Whether the fit only guides the search, and so may understate bad results.
            It is False for the fit behind `Result.posterior`.

    Example:
        >>> import numpy as np
        >>> from nni_nads.probo.space import Space
        >>> space = Space({"x": {"_type": "uniform", "_value": [0, 4]}})
        >>> x = space.encode([{"x": 1}, {"x": 2}, {"x": 3}])
        >>> data = Data(x, np.array([0.5, 0.7, np.nan]), np.array(["ok", "ok", "failed"]))
    """

    x: Points
    y: np.ndarray
    state: np.ndarray
    is_for_search: bool = True

    def take(self, rows: np.ndarray) -> "Data":
        return Data(self.x.take(rows), self.y[rows], self.state[rows], self.is_for_search)

    @property
    def y_or_worst(self) -> np.ndarray:
        """`y` with each failed run set to the worst value seen, for models that ignore failure.

        Example:
            >>> data.y_or_worst
            array([0.5, 0.7, 0.7])
        """
        return np.where(np.isnan(self.y), np.nanmax(self.y), self.y)


class Posterior(Protocol):
    """A model after inference, as `Model.inf` returns it: any object with `post` and `gen`.

    Example:
        A parabola whose minimum is uncertain:

        >>> import numpy as np
        >>> class Parabola:
        ...     def post(self, draws, seed):
        ...         return {"best": np.random.default_rng(seed).normal(size=draws)}
        ...
        ...     def gen(self, x, z, seed):
        ...         return (x["rate"] - z["best"][:, None]) ** 2
    """

    def post(self, draws: int, seed: int) -> Latents:
        """Draw the latent variables z from the posterior. Each draw fixes a whole function of x.

        Args:
            draws: The number of draws.
            seed: The seed for all randomness.

        Returns:
            A dict of arrays, which may be nested, each of shape (draws, ...).

        Example:
            >>> Parabola().post(draws=5, seed=0)["best"].shape
            (5,)
        """

    def gen(self, x: Points, z: Latents, seed: int) -> np.ndarray:
        """Simulate the outcome of evaluating each point, under each draw of z.

        Args:
            x: The candidate points.
            z: Draws from `post`.
            seed: The seed for any further randomness, which is drawn once for each z and shared by
                all points.

        Returns:
            Outcomes of shape (draws, points), with NaN for a run that fails.

        Example:
            >>> from nni_nads.probo.space import Space
            >>> x = Space({"rate": {"_type": "uniform", "_value": [0, 1]}}).encode([{"rate": 0.5}])
            >>> Parabola().gen(x, Parabola().post(draws=5, seed=0), seed=0).shape
            (5, 1)
        """


class Model(Protocol):
    """A probabilistic model of the objective: any object with a method `inf`.

    Example:
        A model that builds on another, and models the logarithm of a positive loss:

        >>> from dataclasses import replace
        >>> import numpy as np
        >>> from nni_nads.probo import GaussianProcess
        >>> class LogProcess:
        ...     def inf(self, data, seed):
        ...         return GaussianProcess().inf(replace(data, y=np.log(data.y)), seed)
    """

    def inf(self, data: Data, seed: int) -> Posterior:
        """Run inference on the observations so far.

        Args:
            data: The observations. At least one of `data.y` is a number.
            seed: The seed for all randomness.

        Returns:
            The `Posterior`.

        Example:
            >>> from nni_nads.probo import minimize
            >>> space = {"x": {"_type": "uniform", "_value": [-1, 1]}}
            >>> result = minimize(lambda p: 1 + p["x"] ** 2, space, 8, model=LogProcess(), seed=0)
            >>> round(result.best_value, 1)
            1.0
        """


def has_normal_noise(*models: Model) -> bool:
    """Return whether all the models assume normal noise, and so treat no result as an outlier."""
    return all(getattr(model, "has_normal_noise", False) for model in models)


def map_latents(function: Callable[[np.ndarray], np.ndarray], z: Latents) -> Latents:
    return {
        name: map_latents(function, value) if isinstance(value, dict) else function(value)
        for name, value in z.items()
    }


def split_seed(seed: int, count: int) -> list[int]:
    """Derive `count` independent seeds from one."""
    return np.random.default_rng(seed).integers(2**31, size=count).tolist()


def moments(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance over the draws that did not fail, or NaN where all did."""
    valid = np.ma.masked_invalid(y)
    return valid.mean(axis=0).filled(np.nan), valid.var(axis=0).filled(np.nan)
