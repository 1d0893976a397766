"""How far an item's statistics lie from those of held-out normal items."""

from typing import Any

import torch
from torch import Tensor, nn

_NEIGHBOURS = 5


def centre_and_spread(values: Tensor) -> Tensor:
    """The median, and a standard deviation that a few hidden outliers cannot inflate."""
    low, median, high = values.quantile(values.new_tensor([0.16, 0.5, 0.84]))
    return torch.stack([median, ((high - low) / 2).clamp_min(1e-6 * (1 + median.abs()))])


class Typicality(nn.Module):
    """The log distance to the nearest normal items, in deviations above the usual one.

    Neighbours, because the statistics of a mixed normal set are far from Gaussian.
    """

    mean: Tensor
    whitening: Tensor
    normal: Tensor
    usual: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("mean", "whitening", "normal", "usual"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def fit(self, statistics: Tensor) -> None:
        count, length = statistics.shape
        std, self.mean = torch.std_mean(statistics, dim=0)
        # A statistic that never varied (a flow that stayed its Gaussian) carries no evidence.
        scale = torch.where(std > 1e-6 * (1 + self.mean.abs()), 1 / std, 0)
        correlation = ((statistics - self.mean) * scale).T.cov()
        ridge = (length / count) ** 2 * torch.eye(length).to(correlation)
        variances, axes = torch.linalg.eigh(correlation + ridge)
        self.whitening = scale[:, None] * axes * variances.rsqrt()
        self.normal = (statistics - self.mean) @ self.whitening
        self.usual = centre_and_spread(self._log_distance(statistics, skip=1))  # past itself

    def forward(self, statistics: Tensor) -> Tensor:
        return (self._log_distance(statistics) - self.usual[0]) / self.usual[1]

    def _log_distance(self, statistics: Tensor, skip: int = 0) -> Tensor:
        distances = torch.cdist((statistics - self.mean) @ self.whitening, self.normal)
        nearest = distances.topk(skip + _NEIGHBOURS, largest=False).values[:, skip:]
        return nearest.mean(1).clamp_min(1e-9).log()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, _ in self.named_buffers():  # their shapes come from the data
            setattr(self, name, torch.empty_like(state[prefix + name]))
        super()._load_from_state_dict(state, prefix, *args)
