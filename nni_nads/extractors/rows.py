"""Extractors for rows of numbers: unchanged, standardised by column, or scaled to one length."""

from typing import Self

import torch.nn.functional as F
from torch import Tensor

from ..data.reading import have_one_unit
from ..flow.features import spread_of
from .base import Extractor


class Rows(Extractor):
    def extract(self, items: Tensor) -> Tensor:
        return items


class Direction(Extractor):
    """Scales each row to a fixed length, which gives cosine distances, as suits embeddings."""

    def extract(self, items: Tensor) -> Tensor:
        return F.normalize(items.flatten(1).float()) * items.shape[1] ** 0.5


class Standardised(Extractor):
    """Subtracts each column's median and divides by its standard deviation.

    Columns of one unit share the largest deviation, lest those that seldom change drown the rest.
    """

    centre: tuple[float, ...] = (0.0,)
    spread: tuple[float, ...] = (1.0,)

    def fit(self, normal: Tensor) -> Self:
        rows = normal.flatten(1).float()
        spread = spread_of(rows).amax(0, True) if have_one_unit(rows.numpy()) else spread_of(rows)
        fields = {"centre": rows.median(0).values, "spread": spread}
        return self.model_copy(update={name: tuple(x.tolist()) for name, x in fields.items()})

    def extract(self, items: Tensor) -> Tensor:
        return self.deviations(items).clamp(-1e4, 1e4)  # a memory bank is kept in float16

    def deviations(self, items: Tensor) -> Tensor:
        rows = items.flatten(1).float()
        return (rows - rows.new_tensor(self.centre)) / rows.new_tensor(self.spread)


class Damped(Standardised):
    """Standardises each column and compresses large values by asinh, for heavy-tailed data."""

    knee: float = 0.5  # the number of standard deviations at which compression starts

    def extract(self, items: Tensor) -> Tensor:
        return (self.deviations(items) / self.knee).asinh()
