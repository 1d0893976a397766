"""The default model."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..protocol import Data, Posterior
from .prior import FastPrior
from .regression import Regression, regress
from .tails import censored_log_score, compress, knees, resolves


@dataclass(frozen=True)
class GaussianProcess:
    """The objective is smooth: a Matérn 5/2 process with a length scale for each parameter.

    The noise level is learned. A failed run counts as the worst value seen. A heavy tail of bad
    results is compressed if that predicts the good ones better, by leave-one-out. Draws are then
    in the objective's units where it is good, and understate how bad it is elsewhere.
    """

    has_normal_noise: ClassVar[bool] = True

    def inf(self, data: Data, seed: int) -> Posterior:
        def fit(values: np.ndarray) -> Regression:
            return regress(FastPrior(data.x.features.shape[1]), data.x, values, seed)

        y = data.y_or_worst
        plain, candidates = fit(y), knees(y)
        if not len(candidates) or resolves(y, plain.leave_one_out()[0], candidates[0]):
            return plain

        def score(one: Regression) -> float:
            mean, deviation = one.leave_one_out()
            return censored_log_score(y, mean, deviation, candidates[0])

        fits = [plain, *(fit(compress(y, knee)) for knee in candidates)]
        return max(fits, key=score)
