"""The members over one view, and the evidence that their forward passes give."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..flow import Flow, Latent
from ..scores import Evidence
from ..views import View
from .patch_density import box_mean
from .spaces import build_flow
from .spec import EnsembleSpec

WORST = 1e18  # stands for what overflowed, on input far from anything seen


class Ensemble(nn.Module):
    """With the architectures of `spec`, and the weights in `states`: one for each member."""

    noise: Tensor
    weights: Tensor

    def __init__(
        self,
        spec: EnsembleSpec,
        view: View,
        states: Sequence[dict[str, Tensor]],
        noise: Tensor,
        rounded: bool,  # whether its coupling networks compute in bfloat16
    ) -> None:
        super().__init__()
        self.spec, self.view, self.rounded = spec, view, rounded
        self.members = nn.ModuleList()
        with torch.random.fork_rng(devices=[]):
            for architecture, state in zip(spec.architectures, states, strict=True):
                flow = build_flow(spec.space, view.shape, spec.sizes, architecture)
                flow.load_state_dict(state)
                flow.accelerate()
                self.members.append(flow)
        # One noise for all images: a score must not depend on the batch, the order or the call.
        self.register_buffer("noise", noise.view(view.shape))
        self.register_buffer("weights", torch.tensor(spec.weights, dtype=torch.float64))
        self.requires_grad_(False).eval()

    @property
    def flows(self) -> list[Flow]:
        return list(self.members)  # type: ignore[arg-type]

    def forward(self, examples: Tensor) -> Evidence:
        x = self.view.continuous(examples.to(self.noise.device), self.noise)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.rounded):
            seen = [_evidence(flow.encode(x), self.spec.smoothing) for flow in self.flows]
        log_likelihoods, statistics, surprise = (
            torch.stack(parts, dim=1) for parts in zip(*seen, strict=True)
        )
        surprise = surprise.mean(1).nan_to_num(WORST).clamp(-WORST, WORST)
        return Evidence(
            log_likelihoods.nan_to_num(-WORST).clamp(-WORST, WORST),
            statistics.nan_to_num(WORST).clamp(-WORST, WORST),
            surprise,
            surprise.amax((1, 2)),
            self.weights,
            math.prod(self.view.shape),
        )


def _evidence(latents: Sequence[Latent], smoothing: float) -> tuple[Tensor, Tensor, Tensor]:
    densities = [latent.log_density() for latent in latents]
    log_likelihood = torch.stack([d.sum((1, 2), dtype=torch.float64) for d in densities]).sum(0)
    log_dets = torch.stack([latent.log_det.sum((1, 2)) for latent in latents], dim=1)
    norms = torch.stack([latent.z.square().sum((1, 2, 3)) for latent in latents], dim=1)
    statistics = torch.stack([log_dets, norms.log()], dim=1).double()
    grids = [d for d, latent in zip(densities, latents, strict=True) if latent.covers_image]
    return log_likelihood, statistics, -_on_finest_grid(grids or densities, smoothing)


def _on_finest_grid(grids: Sequence[Tensor], smoothing: float) -> Tensor:
    """The sum of all levels' maps, each coarse position shared among the fine ones it covers."""
    size = grids[0].shape[1:]
    spread = [
        F.interpolate(grid[:, None], size, mode="bilinear")
        * (grid.shape[1:].numel() / size.numel())
        for grid in grids
    ]
    total = torch.stack(spread).sum(0)
    return ((1 - smoothing) * total + smoothing * box_mean(total))[:, 0]
