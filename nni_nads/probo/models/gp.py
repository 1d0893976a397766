"""The Gaussian process that is ProBO's default model."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..protocol import Data, Latents, Posterior
from ..space import Points
from .prior import FastPrior
from .regression import Regression, regress
from .tails import censored_log_score, compress, knees, resolves


@dataclass(frozen=True)
class GaussianProcess:
    """A model of a smooth objective: a Matérn 5/2 process with a length scale for each parameter.

    The noise level is learned, and a failed run counts as the worst value seen. A heavy tail of bad
    results, as from diverged runs, is compressed if that improves the leave-one-out prediction of
    the good ones. The search then understates the bad regions, but `Result.posterior` does not.

    Example:
        >>> from nni_nads.probo import minimize
        >>> space = {"x": {"_type": "uniform", "_value": [-1, 1]}}
        >>> result = minimize(lambda p: p["x"] ** 2, space, 8, model=GaussianProcess(), seed=0)
        >>> result.best_value < 0.01
        True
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

        fits = {np.inf: plain} | {knee: fit(compress(y, knee)) for knee in candidates}
        knee = max(fits, key=lambda knee: score(fits[knee]))
        if data.is_for_search or fits[knee] is plain:
            return fits[knee]
        mean, deviation = plain.leave_one_out()
        return _Spliced(fits[knee], plain, max(knee, (mean + 3 * deviation)[y <= knee].max()))


@dataclass(frozen=True)
class _Spliced:
    """The plain fit above `level`, and below it the compressed fit, which resolves good values."""

    compressed: Regression
    plain: Regression
    level: float  # the highest that the plain fit may take a good result to be

    def post(self, draws: int, seed: int) -> Latents:
        return self.plain.post(draws, seed)  # standard normal, so they serve both fits

    def gen(self, x: Points, z: Latents, seed: int) -> np.ndarray:
        fine, coarse = self.compressed.gen(x, z, seed), self.plain.gen(x, z, seed)
        return np.where(coarse > self.level, coarse, fine)
