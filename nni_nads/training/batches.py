"""Training batches that are a pure function of the seed and the step, so a resume is exact."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..data.row_file import RowFile
from ..views import View

_MAX_VALUES = 2**25  # of the sample that a flow's start is fitted to


class NormalExamples:
    """One view of the normal items, made continuous: pixels dequantised, features smoothed."""

    def __init__(self, cache: RowFile | Tensor, training: range, view: View) -> None:
        self.cache, self.training, self.view = cache, training, view
        self.noisy = view.training_noise(self.sample)

    def sample(self) -> Tensor:
        """As many training items as is cheap. They are stored in random order."""
        return self.held_out(self.training[: max(16, _MAX_VALUES // math.prod(self.view.shape))])

    def held_out(self, rows: range) -> Tensor:
        """As scoring sees them: with no noise, or a fixed one."""
        x = self.cache[np.asarray(rows)]
        uniform = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
        return self.view.continuous(x, uniform)


class Batches:
    """The `steps` of one round of training. A checkpoint follows each round."""

    def __init__(
        self, examples: NormalExamples, rows: range, batch_size: int, steps: int, seed: int
    ) -> None:
        self.examples, self.rows = examples, rows
        self.batch_size, self.steps, self.seed = batch_size, steps, seed
        self.first_step, self.rank, self.ranks = 0, 0, 1  # `Rounds` moves these

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Tensor]:
        for i in range(self.steps):
            yield self.batch(self.first_step + i)

    def batch(self, step: int) -> Tensor:
        """Each rank takes a whole batch of its own, from one endless shuffled sequence."""
        index = step * self.ranks + self.rank
        epochs, places = np.divmod(
            index * self.batch_size + np.arange(self.batch_size), len(self.rows)
        )
        rows = [
            _shuffled(len(self.rows), self.seed, e)[places[epochs == e]] for e in np.unique(epochs)
        ]
        generator = torch.Generator().manual_seed(self.seed + index)
        return self.examples.noisy(
            self.examples.cache[self.rows.start + np.concatenate(rows)], generator
        )


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
