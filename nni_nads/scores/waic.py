"""The paper's score: minus the members' mean log-likelihood, plus their variance."""

from typing import Self

from torch import Tensor

from ..settings import Settings
from ..waic import waic
from .base import Evidence, InUnit, State


class Waic(InUnit):
    penalty: float = 1.0

    @classmethod
    def plan(cls, settings: Settings) -> Self:
        return cls(unit=settings.score_unit, penalty=settings.score_lambda)

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        return -waic(evidence.in_unit(self.unit), self.penalty, evidence.weights)
