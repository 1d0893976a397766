"""The hottest place of the members' joined maps: the score that the search for defects raises.

A small image or a row is one place.
"""

from torch import Tensor

from .base import Evidence, Score, State


class Peak(Score):
    takes = ("photo",)

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        return evidence.peak
