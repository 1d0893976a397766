"""Minus the members' mean log-likelihood."""

from typing import Self

from torch import Tensor

from ..settings import Settings, Unit
from ..waic import moments
from .base import Evidence, Score, State


class Likelihood(Score):
    unit: Unit = "nats"

    @classmethod
    def plan(cls, settings: Settings) -> Self:
        return cls(unit=settings.score_unit)

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        mean, _ = moments(evidence.in_unit(self.unit), evidence.weights)
        return -mean
