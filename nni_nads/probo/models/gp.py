"""The default model."""

from dataclasses import dataclass

from ..protocol import Data, Posterior
from .prior import FastPrior
from .regression import regress


@dataclass(frozen=True)
class GaussianProcess:
    """The objective is smooth: a Matérn 5/2 process with a length scale for each parameter.

    The noise level is learned. A failed run counts as the worst value seen.
    """

    def inf(self, data: Data, seed: int) -> Posterior:
        return regress(FastPrior(data.x.features.shape[1]), data.x, data.y_or_worst, seed)
