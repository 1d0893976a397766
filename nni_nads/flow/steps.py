"""The steps within one level of a Glow, and their fast path through the CPU kernel."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .cell import Cell
from .chain import Chain
from .fast import compiled
from .layers import ActNorm, AffineCoupling, InvertibleConv, lu_matrix
from .stock import is_stock, stock


@stock
class GlowStep(nn.Module):
    """One step of Glow: actnorm, an invertible 1x1 convolution and an affine coupling."""

    def __init__(self, channels: int, coupling: nn.Module) -> None:
        super().__init__()
        self.norm = ActNorm(channels)
        self.mix = InvertibleConv(channels)
        self.coupling: Any = coupling

    def forward(self, inputs: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Take a batch, or what the previous step returned, as NNI's `Repeat` passes it on."""
        x, earlier_log_det = inputs if isinstance(inputs, tuple) else (inputs, 0)
        x, norm_log_det = self.norm(x)
        x, mix_log_det = self.mix(x)
        x, log_det = self.coupling(x)
        return x, log_det + (norm_log_det + mix_log_det + earlier_log_det)

    def inverse(self, y: Tensor) -> Tensor:
        return self.norm.inverse(self.mix.inverse(self.coupling.inverse(y)))


class Steps(Chain):
    """A chain that runs as one call of the CPU kernel, if the kernel implements all its steps."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if job := self._job_for(x):
            maps, maps_log_det = self._affine_maps()
            y, log_det = job.steps(x, maps)
            return y, log_det + maps_log_det
        return super().forward(x)

    def _job_for(self, x: Tensor) -> compiled.Job | None:
        if torch.compiler.is_compiling() or (self.recompute and torch.is_grad_enabled()):
            return None
        steps: list[Any] = list(self)
        channels = x.shape[1]
        if not steps or not all(_is_known(step, channels) for step in steps):
            return None
        couplings = map(attrgetter("coupling.network", "coupling.bound", "coupling.clips"), steps)
        cells, bounds, clips = zip(*couplings, strict=True)
        if len(set(clips)) > 1:
            return None
        job = compiled.job_for(x[:, : channels // 2], cells, bounds, clips[0])
        return job if job and job.outputs == channels else None

    def _affine_maps(self) -> tuple[Tensor, Tensor]:
        """Fold each step's actnorm and 1x1 convolution into one matrix with an offset column.

        Returns:
            The matrices, of shape (steps, channels, channels + 1), and their total log-determinant.
        """

        def stacked(name: str) -> Tensor:
            return torch.stack(list(map(attrgetter(name), self)))

        log_diagonal, log_scale = stacked("mix.log_diagonal"), stacked("norm.log_scale")
        diagonal = stacked("mix.sign") * log_diagonal.exp()
        matrices = lu_matrix(stacked("mix.permutation"), stacked("mix.triangles"), diagonal)
        matrices = matrices * log_scale.exp().view(len(self), 1, -1)
        offsets = (matrices * stacked("norm.shift").view(len(self), 1, -1)).sum(2, keepdim=True)
        return torch.cat([matrices, offsets], 2), log_diagonal.sum() + log_scale.sum()


def _is_known(step: Any, channels: int) -> bool:
    """Return whether `step` is an unmodified `GlowStep`, which kernel/steps.h implements."""
    return (
        is_stock(step, GlowStep)
        and is_stock(step.norm, ActNorm)
        and step.norm.shift.shape == step.norm.log_scale.shape == (channels, 1, 1)
        and is_stock(step.mix, InvertibleConv)
        and is_stock(step.coupling, AffineCoupling)
        and step.coupling.sizes == [channels // 2] * 2
        and is_stock(step.coupling.network, Cell)
        and step.coupling.network.fast
    )
