"""The mean of the hottest few positions of the heat map, for small defects."""

import torch
from torch import Tensor

from .base import Evidence, Score, State


class Local(Score):
    share: float = 0.01  # of the positions

    takes = ("image", "map", "photo")

    def fit(self, normal: Evidence) -> State:
        std, mean = torch.std_mean(normal.anomaly_map)
        return {"moments": torch.stack([mean, std.clamp_min(1e-6)])}

    def heat(self, evidence: Evidence, state: State) -> Tensor:
        """How unlikely each position is, in deviations above normal items."""
        return (evidence.anomaly_map - state["moments"][0]) / state["moments"][1]

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        heat = self.heat(evidence, state).flatten(1)
        count = max(1, round(self.share * heat.shape[1]))
        return heat.topk(count).values.mean(1)
