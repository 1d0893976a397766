"""Rows of numbers, as they are."""

from torch import Tensor

from .base import VectorView


class Rows(VectorView):
    def extract(self, items: Tensor) -> Tensor:
        return items
