"""Standardisation of results."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Units:
    """The shift and scale in which priors are stated."""

    centre: float
    spread: float

    @classmethod
    def of(cls, y: np.ndarray) -> "Units":
        return cls(float(y.mean()), float(y.std()) if np.ptp(y) else 1.0)

    def standardize(self, y: np.ndarray) -> np.ndarray:
        return (y - self.centre) / self.spread

    def restore(self, y: np.ndarray) -> np.ndarray:
        return self.centre + self.spread * y
