"""A flow over whole items: the paper's density, and the only one whose likelihood is exact."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..box_mean import box_mean
from ..flow import Flow
from ..flow.quantisation import dequantise
from .base import Density, Output

WORST = 1e18  # stands for what overflowed, on input far from anything seen


class FlowDensity(Density):
    """It is searched and trained by the pipeline, and so has no `fit`.

    Args:
        bits: The depth that pixels are cut to; 0 for features that are continuous already.
        smoothing: The share of a position's value that is the mean of the 3x3 around it.
    """

    noise: Tensor
    is_bfloat16 = False  # whether the coupling networks compute in it

    def __init__(self, flow: Flow, shape: Sequence[int], bits: int, smoothing: float) -> None:
        super().__init__()
        self.flow, self.shape, self.bits, self.smoothing = flow, tuple(shape), bits, smoothing
        if bits:  # one noise for all: a score must not depend on the batch, the order or the call
            generator = torch.Generator().manual_seed(0)
            self.register_buffer("noise", torch.rand(self.shape, generator=generator))

    def nll(self, grid: Tensor) -> Tensor:
        return self(grid).nll

    def forward(self, grid: Tensor, without: Sequence[int] = ()) -> Output:
        x = grid.flatten(1) if len(self.shape) == 1 else grid
        x = dequantise(x, self.noise, self.bits) if self.bits else x.float()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.is_bfloat16):
            latents = self.flow.encode(x)
        densities = [latent.log_density() for latent in latents]
        total = torch.stack([d.sum((1, 2), dtype=torch.float64) for d in densities]).sum(0)
        log_dets = torch.stack([latent.log_det.sum((1, 2)) for latent in latents], dim=1)
        norms = torch.stack([latent.z.square().sum((1, 2, 3)) for latent in latents], dim=1)
        maps = [d for d, latent in zip(densities, latents, strict=True) if latent.covers_image]
        return Output(
            nll=-self._summed(maps or densities),
            log_likelihood=-bounded(-total),
            statistics=bounded(torch.stack([log_dets, norms.log()], dim=1).double()),
        )

    def _summed(self, maps: Sequence[Tensor]) -> Tensor:
        """All levels' maps, with each coarse position shared among the fine ones that it covers."""
        size = maps[0].shape[1:]
        spread = [
            F.interpolate(own[:, None], size, mode="bilinear")
            * (own.shape[1:].numel() / size.numel())
            for own in maps
        ]
        total = torch.stack(spread).sum(0)
        return ((1 - self.smoothing) * total + self.smoothing * box_mean(total))[:, 0]


def bounded(x: Tensor) -> Tensor:
    return x.nan_to_num(WORST).clamp(-WORST, WORST)
