"""The score `typicality`: how far an item's flow statistics lie from those of normal items."""

import torch
from torch import Tensor

from .base import Evidence, Score, State, centre_and_spread
from .statistics import STATISTICS, Statistic

_MOST_NEIGHBOURS = 40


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
    # By group, how far distances are relative to the neighbours' own. 1 is a local outlier factor.
    relative: dict[str, float] = {}
    softness: float = 0.0  # of the groups' maximum, in deviations, so that two faint signs add up

    def on_pixels(self, normal_items: int) -> "Typicality":
        """Return the score as flows on pixels have it, which give far more statistics."""
        groups = {
            "density": ["densities"],
            "texture": ["texture"],
            "structure": ["structure"],
            "joint": ["textures", "latents", "activity"],
        }
        neighbours = min(max(self.neighbours, normal_items // 10), _MOST_NEIGHBOURS)
        # Simple images' densities lie close together, and busy ones' far apart. But a wholly
        # relative distance would excuse what lies beyond a sparse tail.
        manner = {"relative": {"density": 0.5}, "folds": 5, "softness": 0.5}
        return self.model_copy(update={"groups": groups, "neighbours": neighbours} | manner)

    def fit(self, normal: Evidence) -> State:
        state: dict[str, Tensor] = {}
        for name, statistics in self._summaries(normal).items():
            mean, whitening = _whitening(statistics)
            points, share = (statistics - mean) @ whitening, self.relative.get(name, 0.0)
            scale = centre_and_spread(self._normal_distances(statistics, share))
            tensors = {"mean": mean, "whitening": whitening, "normal": points, "moments": scale}
            if share:
                tensors["spacing"] = self._spacing(points, share)
            state |= {f"{name}_{key}": tensor for key, tensor in tensors.items()}
        return state

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        standardised = []
        for name, statistics in self._summaries(evidence).items():
            points = (statistics - state[f"{name}_mean"]) @ state[f"{name}_whitening"]
            centre, spread = state[f"{name}_moments"]
            normal, spacing = state[f"{name}_normal"], state.get(f"{name}_spacing")
            standardised.append((self._log_distance(points, normal, spacing) - centre) / spread)
        if self.softness:
            return self.softness * (torch.stack(standardised) / self.softness).logsumexp(0)
        return torch.stack(standardised).amax(0)

    def scale(self, normal: Evidence, state: State) -> Tensor:
        return normal.weights.new_tensor([0.0, 1.0])  # `forward` has standardised it

    def _summaries(self, evidence: Evidence) -> dict[str, Tensor]:
        return {
            name: torch.cat([STATISTICS[statistic](evidence) for statistic in group], dim=1)
            for name, group in self.groups.items()
        }

    def _normal_distances(self, statistics: Tensor, share: float) -> Tensor:
        """Return each normal item's log distance from the others, less a `share` of theirs."""
        # A whitening of so many statistics draws the items that it was fitted to unduly close.
        distances, folds = [], torch.arange(len(statistics)) % self.folds
        is_alone = self.folds == 1  # then the only fold is measured against itself
        for fold in range(self.folds):
            is_other = (folds != fold) | is_alone
            mean, whitening = _whitening(statistics[is_other])
            points = (statistics - mean) @ whitening
            held_out, others = points[folds == fold], points[is_other]
            spacing = self._spacing(others, share) if share else None
            distances.append(self._log_distance(held_out, others, spacing, skip=is_alone))
        return torch.cat(distances)

    def _spacing(self, normal: Tensor, share: float) -> Tensor:
        """Return the `share` of each normal point's log distance from the others."""
        return share * self._log_distance(normal, normal, None, skip=1)

    def _log_distance(
        self, points: Tensor, normal: Tensor, spacing: Tensor | None, skip: int = 0
    ) -> Tensor:
        """Return the log distances, less any `spacing`. A normal point must `skip` itself."""
        # Not `cdist`, which changes its method with the batch's size, and so cannot be exported.
        squares = points.square().sum(1, True) + normal.square().sum(1) - 2 * points @ normal.T
        count = min(skip + self.neighbours, len(normal))
        nearest, rows = (
            x[:, skip:] for x in squares.clamp_min(0).sqrt().topk(count, largest=False)
        )
        distance = nearest.mean(1).clamp_min(self.closest).log()
        return distance if spacing is None else distance - spacing[rows].mean(1)


def _whitening(statistics: Tensor) -> tuple[Tensor, Tensor]:
    count, length = statistics.shape
    std, mean = torch.std_mean(statistics, dim=0)
    # A statistic that never varied (a flow that stayed its Gaussian) carries no evidence.
    scale = torch.where(std > 1e-6 * (1 + mean.abs()), 1 / std, 0)
    correlation = ((statistics - mean) * scale).T.cov()
    ridge = (length / count) ** 2 * torch.eye(length).to(correlation)
    variances, axes = torch.linalg.eigh(correlation + ridge)
    return mean, scale[:, None] * axes * variances.rsqrt()
