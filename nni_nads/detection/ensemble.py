"""The members over one view, and every score that their forward passes give."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..flow import Flow, Latent
from ..flow.quantisation import dequantise
from ..waic import moments, nats_per, waic
from .spec import EnsembleSpec
from .typicality import Typicality

_LOCAL_SHARE = 0.01  # of the positions, which `local` averages
_WORST = 1e18  # stands for what overflowed, on input far from anything seen


class Evidence(NamedTuple):
    """What the members saw in a batch. All scores are functions of it."""

    log_likelihoods: Tensor  # (batch, members)
    statistics: Tensor  # (batch, members, 2, levels): log-determinants, and log latent norms
    surprise: Tensor  # (batch, height, width): the negative log-density of each position

    @classmethod
    def join(cls, batches: Sequence["Evidence"]) -> "Evidence":
        return cls(*(torch.cat(parts) for parts in zip(*batches, strict=True)))


class Ensemble(nn.Module):
    noise: Tensor
    weights: Tensor
    usual_surprise: Tensor  # its mean and deviation on normal items

    def __init__(self, spec: EnsembleSpec, members: Sequence[Flow]) -> None:
        super().__init__()
        self.spec = spec
        self.members = nn.ModuleList(members)
        self.shape = members[0].shape
        # One noise for all images: a score must not depend on the batch, the order or the call.
        noise = torch.rand(self.shape, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise)
        self.register_buffer("weights", torch.tensor(spec.weights, dtype=torch.float64))
        self.register_buffer("usual_surprise", torch.tensor([0.0, 1.0]))
        # The log-determinants tell apart images that are too simple. Among the other statistics,
        # whose tails are heavy, they would be drowned, so they are also judged alone.
        self.volume_typicality, self.joint_typicality = Typicality(), Typicality()
        for member in members:
            member.accelerate()

    def forward(self, x: Tensor) -> Evidence:
        x = dequantise(x, self.noise, self.spec.bits) if x.dtype == torch.uint8 else x.float()
        flows: list[Flow] = list(self.members)  # type: ignore[arg-type]
        seen = [_evidence(flow.encode(x)) for flow in flows]
        log_likelihoods, statistics, surprise = (
            torch.stack(parts, dim=1) for parts in zip(*seen, strict=True)
        )
        return Evidence(
            log_likelihoods.nan_to_num(-_WORST).clamp(-_WORST, _WORST),
            statistics.nan_to_num(_WORST).clamp(-_WORST, _WORST),
            surprise.mean(1).nan_to_num(_WORST).clamp(-_WORST, _WORST),
        )

    def fit(self, validation: Evidence) -> None:
        """Learn what is usual, from normal items that training never saw."""
        volumes, joint = _summaries(validation)
        self.volume_typicality.fit(volumes)
        self.joint_typicality.fit(joint)
        std, mean = torch.std_mean(validation.surprise)
        self.usual_surprise.copy_(torch.stack([mean, std.clamp_min(1e-6)]))

    def heat(self, evidence: Evidence) -> Tensor:
        """How unlikely each position is, in deviations above the usual."""
        return (evidence.surprise - self.usual_surprise[0]) / self.usual_surprise[1]

    def scores(self, evidence: Evidence) -> dict[str, Tensor]:
        """By name. Higher is more unusual."""
        unit = nats_per(self.spec.score_unit, self.noise.numel())
        log_likelihoods = evidence.log_likelihoods.T / unit
        mean, variance = moments(log_likelihoods, self.weights)
        volumes, joint = _summaries(evidence)
        scores = {
            "likelihood": -mean,
            "waic": -waic(log_likelihoods, self.spec.score_lambda, self.weights),
            "disagreement": variance,
            "typicality": self.volume_typicality(volumes).maximum(self.joint_typicality(joint)),
        }
        if len(self.shape) == 3:
            heat = self.heat(evidence).flatten(1)
            count = max(1, round(_LOCAL_SHARE * heat.shape[1]))
            scores["local"] = heat.topk(count).values.mean(1).double()
        return scores


def _summaries(evidence: Evidence) -> tuple[Tensor, Tensor]:
    """The members' mean log-determinants; and those with the latent norms and the disagreement."""
    means = evidence.statistics.mean(1)
    disagreement = moments(evidence.log_likelihoods.T)[1].add(1e-6).log()
    return means[:, 0], torch.cat([means.flatten(1), disagreement[:, None]], dim=1)


def _evidence(latents: Sequence[Latent]) -> tuple[Tensor, Tensor, Tensor]:
    densities = [latent.log_density() for latent in latents]
    log_likelihood = torch.stack([d.sum((1, 2), dtype=torch.float64) for d in densities]).sum(0)
    log_dets = torch.stack([latent.log_det.sum((1, 2)) for latent in latents], dim=1)
    norms = torch.stack([latent.z.square().sum((1, 2, 3)) for latent in latents], dim=1)
    statistics = torch.stack([log_dets, norms.log()], dim=1).double()
    grids = [d for d, latent in zip(densities, latents, strict=True) if latent.covers_image]
    return log_likelihood, statistics, -_on_finest_grid(grids or densities)


def _on_finest_grid(grids: Sequence[Tensor]) -> Tensor:
    """The sum of all levels' maps, each coarse position shared among the fine ones it covers."""
    size = grids[0].shape[1:]
    spread = [
        F.interpolate(grid[:, None], size, mode="bilinear")
        * (grid.shape[1:].numel() / size.numel())
        for grid in grids
    ]
    total = torch.stack(spread).sum(0)
    # A defect spans neighbouring positions, and noise does not.
    return 0.5 * (total + F.avg_pool2d(total, 3, 1, 1, count_include_pad=False))[:, 0]
