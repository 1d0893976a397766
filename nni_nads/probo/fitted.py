"""A model's posterior after a search, in the terms of the search space and of the metric."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from .monte_carlo import draw
from .protocol import Latents, Posterior, split_seed
from .space import Parameters, Space


class FittedPosterior:
    """What the model believes after the results so far, as `Result.posterior` holds it.

    Args:
        infer: Runs the model's inference. It is called once, when the posterior is first used.
        space: The search space.
        sign: 1 for a metric that is minimised, and -1 for one that is maximised.

    Example:
        >>> from nni_nads.probo import minimize
        >>> space = {"x": {"_type": "uniform", "_value": [-1, 1]}}
        >>> posterior = minimize(lambda p: p["x"] ** 2, space, 10, seed=0).posterior
    """

    def __init__(self, infer: Callable[[], Posterior], space: Space, sign: float) -> None:
        self._posterior, self._space, self._sign = cache(infer), space, sign

    def sample(self, points: Iterable[Parameters], draws: int = 1000, seed: int = 0) -> np.ndarray:
        """Simulate the metric at any points of the space. Each draw is one function of them.

        Args:
            points: The parameters of each point, as `Optimizer.ask` returns them.
            draws: The number of draws.
            seed: The same seed gives the same functions, which are those of `latents`.

        Returns:
            Values with the metric's own sign, of shape (draws, points). NaN is a run that fails.

        Example:
            >>> posterior.sample([{"x": 0.3}, {"x": -0.55}]).mean(axis=0).round(1)
            array([0.1, 0.3])
        """
        x, z = self._space.encode(points), self.latents(draws, seed)
        return self._sign * draw(self._posterior(), x, z, draws, split_seed(seed, 2)[1])

    def latents(self, draws: int = 1000, seed: int = 0) -> Latents:
        """Draw the model's latent variables, such as the sites of a Pyro program.

        Args:
            draws: The number of draws.
            seed: The seed for all randomness.

        Returns:
            Arrays of shape (draws, ...) by name. They describe a maximised metric negated.

        Example:
            >>> {name: len(values) for name, values in posterior.latents(5).items()}
            {'weights': 5}
        """
        return self._posterior().post(draws, split_seed(seed, 2)[0])
