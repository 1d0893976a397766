"""The score `typicality`: how far an item's flow statistics lie from those of normal items."""

import torch
from torch import Tensor

from .base import Evidence, Score, State, centre_and_spread
from .statistics import STATISTICS, Statistic


class Typicality(Score):
    """The log distance from an item's statistics to those of the nearest normal items.

    It uses neighbours because the statistics of a mixed normal set are far from Gaussian. The
    distance is measured in each group of statistics, standardised, and the largest counts. A small
    group exposes images that are too simple, whose few signs would drown among all statistics.
    """

    neighbours: int = 5
    closest: float = 1e-3  # a floor on distances, so that rounding between duplicates is ignored
    groups: dict[str, list[Statistic]] = {
        "volume": ["volumes"],
        "joint": ["levels", "disagreement"],
    }
    folds: int = 1  # of the normal items; with several, each is whitened by the others

    def on_pixels(self) -> "Typicality":
        """Return the score as flows on pixels have it, which give far more statistics."""
        groups = {
            "density": ["densities"],
            "texture": ["texture"],
            "joint": ["textures", "latents"],
        }
        return self.model_copy(update={"groups": groups, "folds": 5})

    def fit(self, normal: Evidence) -> State:
        state: dict[str, Tensor] = {}
        for name, statistics in self._summaries(normal).items():
            mean, whitening = _whitening(statistics)
            points = (statistics - mean) @ whitening
            scale = centre_and_spread(self._normal_distances(statistics, points))
            tensors = {"mean": mean, "whitening": whitening, "normal": points, "moments": scale}
            state |= {f"{name}_{key}": tensor for key, tensor in tensors.items()}
        return state

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        standardised = []
        for name, statistics in self._summaries(evidence).items():
            points = (statistics - state[f"{name}_mean"]) @ state[f"{name}_whitening"]
            centre, spread = state[f"{name}_moments"]
            distance = self._log_distance(points, state[f"{name}_normal"])
            standardised.append((distance - centre) / spread)
        return torch.stack(standardised).amax(0)

    def scale(self, normal: Evidence, state: State) -> Tensor:
        return normal.weights.new_tensor([0.0, 1.0])  # `forward` has standardised it

    def _summaries(self, evidence: Evidence) -> dict[str, Tensor]:
        return {
            name: torch.cat([STATISTICS[statistic](evidence) for statistic in group], dim=1)
            for name, group in self.groups.items()
        }

    def _normal_distances(self, statistics: Tensor, points: Tensor) -> Tensor:
        """Return each normal item's log distance from the others, given their whitened `points`."""
        if self.folds == 1:
            return self._log_distance(points, points, skip=1)  # the nearest is the item itself
        # A whitening of so many statistics draws the items that it was fitted to unduly close.
        distances, folds = [], torch.arange(len(statistics)) % self.folds
        for fold in range(self.folds):
            mean, whitening = _whitening(statistics[folds != fold])
            points = (statistics - mean) @ whitening
            distances.append(self._log_distance(points[folds == fold], points[folds != fold]))
        return torch.cat(distances)

    def _log_distance(self, points: Tensor, normal: Tensor, skip: int = 0) -> Tensor:
        # Not `cdist`, which changes its method with the batch's size, and so cannot be exported.
        squares = points.square().sum(1, True) + normal.square().sum(1) - 2 * points @ normal.T
        nearest = squares.clamp_min(0).sqrt().topk(skip + self.neighbours, largest=False).values
        return nearest[:, skip:].mean(1).clamp_min(self.closest).log()


def _whitening(statistics: Tensor) -> tuple[Tensor, Tensor]:
    count, length = statistics.shape
    std, mean = torch.std_mean(statistics, dim=0)
    # A statistic that never varied (a flow that stayed its Gaussian) carries no evidence.
    scale = torch.where(std > 1e-6 * (1 + mean.abs()), 1 / std, 0)
    correlation = ((statistics - mean) * scale).T.cov()
    ridge = (length / count) ** 2 * torch.eye(length).to(correlation)
    variances, axes = torch.linalg.eigh(correlation + ridge)
    return mean, scale[:, None] * axes * variances.rsqrt()
