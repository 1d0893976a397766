"""A model for a loss that falls and then rises with the size of a network."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..protocol import Data, Posterior
from ..space import Points
from .pyro_model import PyroModel, as_tensor
from .units import Units

_ROUNDING = 0.05  # how far the tip of the V is rounded, as a share of the range


class Basin:
    """A V in each parameter, with its own two slopes, above one floor:

        y = floor + sum(falling max(bottom - u, 0) + rising max(u - bottom, 0)) + noise

    where u is the parameter's position on its own scale, logarithmic for a log range.

    Args:
        sizes: The parameters that have a basin, by default all. The rest count as noise, so give
            them to a Gaussian process in an `Ensemble`.
        options: `inference`, `samples` and `steps`, as for `PyroModel`.
    """

    def __init__(self, sizes: str | Sequence[str] = (), **options: Any) -> None:
        self.reads = [sizes] if isinstance(sizes, str) else list(sizes)
        self._pyro = PyroModel(_program, **options)

    def __repr__(self) -> str:
        return f"Basin({self.reads!r}, inference={self._pyro.inference!r})"

    def inf(self, data: Data, seed: int) -> Posterior:
        axes = [data.x.names.index(name) for name in self.reads or data.x.names]
        units = Units.of(data.y_or_worst)

        def positions(x: Points) -> Tensor:
            return as_tensor(x.positions[:, axes])

        fitted = self._pyro.condition(positions, data.x, units.standardize(data.y_or_worst), seed)
        return replace(fitted, predict=lambda x, z: units.restore(fitted.predict(x, z)))


def _program(u: Tensor, y: Tensor) -> None:
    ones = torch.ones(u.shape[1])
    bottom = pyro.sample("bottom", dist.Beta(1.5 * ones, 1.5).to_event(1))
    falling, rising = pyro.sample("slopes", dist.LogNormal(ones.expand(2, -1), 1.0).to_event(2))
    floor = pyro.sample("floor", dist.Normal(-1.0, 1.5))
    noise = pyro.sample("noise", dist.LogNormal(-1.5, 1.0))
    distance = torch.sqrt((u - bottom) ** 2 + _ROUNDING**2)  # a kink would stall the samplers
    walls = (falling * (distance - (u - bottom)) + rising * (distance + (u - bottom))) / 2
    pyro.sample("y", dist.StudentT(4.0, floor + walls.sum(dim=1), noise).to_event(1), obs=y)
