"""The adapter for a model written one draw and one point at a time, as in the paper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..protocol import Data, Latents, Posterior, split_seed
from ..space import Points


class ScalarModel:
    """A model from two plain functions. It is slow, so give the optimiser small `fidelities`.

    Args:
        inf: `inf(data)` runs inference and returns a function `post(seed)` that draws one z.
        gen: `gen(x, z, seed)` draws one outcome at x, a dict of numbers.
    """

    def __init__(
        self,
        inf: Callable[[Data], Callable[[int], Any]],
        gen: Callable[[dict[str, float], Any, int], float],
    ) -> None:
        self._inf, self._gen = inf, gen

    def inf(self, data: Data, seed: int) -> Posterior:
        return _Loops(self._inf(data), self._gen)


@dataclass(frozen=True)
class _Loops:
    post_one: Callable[[int], Any]
    gen_one: Callable[[dict[str, float], Any, int], float]

    def post(self, draws: int, seed: int) -> Latents:
        return {"z": np.fromiter(map(self.post_one, split_seed(seed, draws)), object)}

    def gen(self, x: Points, z: Latents, seed: int) -> np.ndarray:
        rows = zip(*(x[name].tolist() for name in x.names), strict=True)
        points = [dict(zip(x.names, row, strict=True)) for row in rows]
        draws = zip(z["z"], split_seed(seed, len(z["z"])), strict=True)
        return np.array([[self.gen_one(p, one, own) for p in points] for one, own in draws], float)
