"""The variance of the members' log-likelihoods."""

from typing import Self

from torch import Tensor

from ..settings import Settings, Unit
from ..waic import moments
from .base import Evidence, Score, State


class Disagreement(Score):
    unit: Unit = "nats"

    @classmethod
    def plan(cls, settings: Settings) -> Self:
        return cls(unit=settings.score_unit)

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        _, variance = moments(evidence.in_unit(self.unit), evidence.weights)
        return variance
