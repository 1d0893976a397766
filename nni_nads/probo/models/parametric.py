"""A model whose shape the user knows, up to a few coefficients."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from ...errors import NadsError
from ..protocol import Data, Posterior
from .pyro_model import PyroModel
from .scaler import Scaler


class Parametric:
    """y ~ Normal(shape(x, **coefficients), noise), with the noise learned.

    >>> from pyro.distributions import HalfNormal, Normal
    >>> model = Parametric(
    ...     lambda x, best, bend: bend * (x["rate"].log10() - best) ** 2,
    ...     priors={"best": Normal(-3.0, 1.0), "bend": HalfNormal(1.0)},
    ... )

    Args:
        shape: A torch function of the named parameters `x` and the coefficients.
        priors: A Pyro distribution for each coefficient.
        options: `inference`, `samples` and `steps`, as for `PyroModel`.
    """

    has_normal_noise = True

    def __init__(
        self, shape: Callable[..., Tensor], priors: Mapping[str, Any], **options: Any
    ) -> None:
        for name, prior in priors.items():
            if not isinstance(prior, dist.Distribution):
                raise NadsError(f"The prior of {name!r} must be from pyro.distributions: {prior!r}")
        self.shape, self.priors = shape, dict(priors)
        self._pyro = PyroModel(self._program, **options)

    def __repr__(self) -> str:
        return f"Parametric({self.shape!r}, priors={self.priors!r})"

    def inf(self, data: Data, seed: int) -> Posterior:
        program = partial(self._program, spread=Scaler.of(data.y_or_worst).spread)
        return replace(self._pyro, program=program).inf(data, seed)

    def _program(self, x: dict[str, Tensor], y: Tensor, spread: float) -> None:
        drawn = {name: pyro.sample(f"shape.{name}", prior) for name, prior in self.priors.items()}
        noise = spread * pyro.sample("noise", dist.LogNormal(-1.5, 1.0))
        with pyro.plate("results", len(y)):
            pyro.sample("y", dist.Normal(self.shape(x, **drawn), noise), obs=y)
