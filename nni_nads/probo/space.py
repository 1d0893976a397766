"""An NNI search space as the unit cube, with one axis for each parameter, nested ones included."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import NadsError
from .parameters import Choice, Range, is_nested, parse

Parameters = dict[str, Any]

_INACTIVE = 0.5  # where a parameter rests while its branch is not chosen


@dataclass(frozen=True)
class Axis:
    name: str
    """In full, such as "optimizer/sgd/momentum"."""
    keys: tuple[str, ...]
    """Where its value lies in a trial's nested parameters."""
    parameter: Range | Choice
    branch: tuple[int, float] | None
    """The axis that it is nested under, and the position there that turns it on."""

    def is_active(self, u: np.ndarray, active: np.ndarray) -> Any:
        if self.branch is None:
            return True
        parent, position = self.branch
        return active[..., parent] & (u[..., parent] == position)


class Space:
    def __init__(self, search_space: Mapping[str, Any]) -> None:
        if not isinstance(search_space, Mapping) or not search_space:
            raise NadsError(f"A search space is a dict of parameters, not {search_space!r}.")
        self.axes: list[Axis] = []
        self._add(search_space, prefix="", keys=(), branch=None)
        self.names = [axis.name for axis in self.axes]
        self.ordered = np.array([axis.parameter.ordered for axis in self.axes])

    def _add(
        self,
        entries: Mapping[str, Any],
        prefix: str,
        keys: tuple[str, ...],
        branch: tuple[int, float] | None,
    ) -> None:
        for key, spec in entries.items():
            if key == "_name":
                continue
            name, here = f"{prefix}{key}", len(self.axes)
            parameter = parse(name, spec)
            if not is_nested(spec):
                self.axes.append(Axis(name, (*keys, key), parameter, branch))
                continue
            self.axes.append(Axis(name, (*keys, key, "_name"), parameter, branch))
            for option in spec["_value"]:
                chosen = (here, parameter.encode(option["_name"]))
                self._add(option, f"{name}/{option['_name']}/", (*keys, key), chosen)

    def index(self, name: str) -> int:
        if name not in self.names:
            raise NadsError(f"No parameter is called {name!r}: the space has {self.names}.")
        return self.names.index(name)

    def position(self, name: str, value: Any) -> float:
        parameter = self.axes[self.index(name)].parameter
        try:
            return parameter.encode(value)
        except ValueError as error:
            raise NadsError(f"Parameter {name!r} is {value!r}: {error}.") from None

    def points(self, u: np.ndarray) -> "Points":
        """The valid points nearest to the rows of `u`. Equal parameters give equal rows."""
        u = np.clip(u, 0.0, 1.0)
        active = np.ones(u.shape, bool)
        for i, axis in enumerate(self.axes):
            active[:, i] = axis.is_active(u, active)
            u[:, i] = axis.parameter.snap(np.where(active[:, i], u[:, i], _INACTIVE))
        return Points(self, u)

    def encode(self, trials: Iterable[Parameters]) -> "Points":
        rows = [self._encode(parameters) for parameters in trials]
        return self.points(np.reshape(rows, (-1, len(self.axes))))

    def _encode(self, parameters: Parameters) -> np.ndarray:
        u, active = np.full(len(self.axes), _INACTIVE), np.ones(len(self.axes), bool)
        for i, axis in enumerate(self.axes):
            active[i] = axis.is_active(u, active)
            if active[i]:
                value: Any = parameters
                for key in axis.keys:
                    if not isinstance(value, Mapping) or key not in value:
                        raise NadsError(f"Parameter {axis.name!r} is missing from {parameters!r}.")
                    value = value[key]
                u[i] = self.position(axis.name, value)
        return u

    def decode(self, u: np.ndarray) -> Parameters:
        parameters: Parameters = {}
        active = np.ones(len(self.axes), bool)
        for i, axis in enumerate(self.axes):
            active[i] = axis.is_active(u, active)
            if active[i]:
                level = parameters
                for key in axis.keys[:-1]:
                    level = level.setdefault(key, {})
                level[axis.keys[-1]] = deepcopy(axis.parameter.decode(u[i]))
        return parameters


class Points:
    """A batch of points of the search space, as a model sees them."""

    def __init__(self, space: Space, u: np.ndarray) -> None:
        self._space = space
        self._u = u

    def __len__(self) -> int:
        return len(self._u)

    def __getitem__(self, name: str) -> np.ndarray:
        """(points,) values of one parameter; for options that are not numbers, their index."""
        i = self._space.index(name)
        return self._space.axes[i].parameter.numbers(self._u[:, i])

    @property
    def names(self) -> list[str]:
        return list(self._space.names)

    @property
    def positions(self) -> np.ndarray:
        """(points, parameters) in [0, 1], on each parameter's own scale: a log scale, say."""
        return self._u

    @cached_property
    def features(self) -> np.ndarray:
        """(points, columns): the positions, with unordered choices spread to a column an option."""
        axes = self._space.axes
        return np.hstack([axis.parameter.features(self._u[:, i]) for i, axis in enumerate(axes)])

    def columns(self, names: Iterable[str]) -> np.ndarray:
        """Which columns of `features` belong to these parameters."""
        widths = [axis.parameter.features(np.zeros(1)).shape[1] for axis in self._space.axes]
        owners = np.repeat(np.arange(len(widths)), widths)
        return np.flatnonzero(np.isin(owners, [self._space.index(name) for name in names]))

    def take(self, rows: np.ndarray) -> "Points":
        return Points(self._space, self._u[rows])
