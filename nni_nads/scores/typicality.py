"""How far an item's statistics lie from those of held-out normal items."""

import torch
from torch import Tensor

from ..waic import moments
from .base import Evidence, Score, State, centre_and_spread


class Typicality(Score):
    """The log distance to the nearest normal items, in deviations above their own.

    Neighbours, because the statistics of a mixed normal set are far from Gaussian. The
    log-determinants tell apart images that are too simple. Among the other statistics, whose tails
    are heavy, they would be drowned, so they are also judged alone, and the worse verdict counts.
    """

    neighbours: int = 5
    closest: float = 1e-3  # between copies of an item there is only rounding, which must not count

    def fit(self, normal: Evidence) -> State:
        state: dict[str, Tensor] = {}
        for name, statistics in _summaries(normal).items():
            mean, whitening = _whitening(statistics)
            points = (statistics - mean) @ whitening
            # The nearest normal item of a normal item is itself, which does not count.
            scale = centre_and_spread(self._log_distance(points, points, skip=1))
            own = {"mean": mean, "whitening": whitening, "normal": points, "moments": scale}
            state |= {f"{name}_{key}": tensor for key, tensor in own.items()}
        return state

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        verdicts = []
        for name, statistics in _summaries(evidence).items():
            points = (statistics - state[f"{name}_mean"]) @ state[f"{name}_whitening"]
            centre, spread = state[f"{name}_moments"]
            distance = self._log_distance(points, state[f"{name}_normal"])
            verdicts.append((distance - centre) / spread)
        return torch.stack(verdicts).amax(0)

    def scale(self, normal: Evidence, state: State) -> Tensor:
        return normal.weights.new_tensor([0.0, 1.0])  # it is in deviations already

    def _log_distance(self, points: Tensor, normal: Tensor, skip: int = 0) -> Tensor:
        # Not `cdist`, which changes its method with the batch's size, and so cannot be exported.
        squares = points.square().sum(1, True) + normal.square().sum(1) - 2 * points @ normal.T
        distances = squares.clamp_min(0).sqrt()
        nearest = distances.topk(skip + self.neighbours, largest=False).values
        return nearest[:, skip:].mean(1).clamp_min(self.closest).log()


def _summaries(evidence: Evidence) -> dict[str, Tensor]:
    """The members' mean log-determinants; and those with the latent norms and the disagreement."""
    means = evidence.statistics.mean(1)
    disagreement = moments(evidence.log_likelihoods.T)[1].add(1e-6).log()
    joint = torch.cat([means.flatten(1), disagreement[:, None]], dim=1)
    return {"volume": means[:, 0], "joint": joint}


def _whitening(statistics: Tensor) -> tuple[Tensor, Tensor]:
    count, length = statistics.shape
    std, mean = torch.std_mean(statistics, dim=0)
    # A statistic that never varied (a flow that stayed its Gaussian) carries no evidence.
    scale = torch.where(std > 1e-6 * (1 + mean.abs()), 1 / std, 0)
    correlation = ((statistics - mean) * scale).T.cov()
    ridge = (length / count) ** 2 * torch.eye(length).to(correlation)
    variances, axes = torch.linalg.eigh(correlation + ridge)
    return mean, scale[:, None] * axes * variances.rsqrt()
