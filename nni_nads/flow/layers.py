"""Invertible layers. Each `forward` returns the output and each position's log-determinant."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .bounds import SigmoidBound
from .quantisation import require_unit_range
from .stock import stock

_CLIP = 3.0  # as in kernel/steps.h


def as_rows(x: Tensor) -> Tensor:
    """Return each position of each example as a row of its channels."""
    return x.movedim(1, -1).flatten(0, -2)


def mix_channels(matrix: Tensor, x: Tensor) -> Tensor:
    """Multiply every position of `x` by `matrix`, at full precision even under autocast."""
    with torch.autocast(x.device.type, enabled=False):
        return torch.bmm(matrix.expand(x.shape[0], -1, -1), x.flatten(2)).view_as(x)


def lu_matrix(permutation: Tensor, triangles: Tensor, diagonal: Tensor) -> Tensor:
    """Multiply out P L U, where `triangles` holds the off-diagonal entries of both L and U."""
    with torch.autocast(triangles.device.type, enabled=False):
        upper = triangles.triu(1) + diagonal.diag_embed()
        return permutation @ (upper + triangles.tril(-1) @ upper)


class Logit(nn.Module):
    """Maps pixel values from [0, 1] onto the real line.

    Pixels pile up at black and at white, and affine steps alone would take very long to learn to
    spread them.
    """

    margin = 1e-4  # keeps both ends finite

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        require_unit_range(x)
        scale = 1 - 2 * self.margin
        log_y, log_rest = (self.margin + scale * x).log(), (self.margin + scale * (1 - x)).log()
        return log_y - log_rest, (math.log(scale) - log_y - log_rest).sum(1)

    def inverse(self, y: Tensor) -> Tensor:
        return (y.sigmoid() - self.margin) / (1 - 2 * self.margin)


@stock
class ActNorm(nn.Module):
    """Glow's activation normalisation: y = (x + shift) * exp(log_scale), for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(channels, 1, 1))
        self.log_scale = nn.Parameter(torch.zeros(channels, 1, 1))

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        std, mean = torch.std_mean(x, dim=(0, 2, 3), correction=0)
        self.shift.copy_(-mean.view_as(self.shift))
        self.log_scale.copy_(-std.clamp_min(1e-4).log().view_as(self.shift))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (x + self.shift) * self.log_scale.exp(), self.log_scale.sum()

    def inverse(self, y: Tensor) -> Tensor:
        return y * (-self.log_scale).exp() - self.shift


class PrincipalAxes(nn.Module):
    """A fixed map of the channels onto their principal axes, the widest first, at unit variance.

    It is not trained: a smooth image's narrow axes are stretched a hundredfold, and so would be
    each step of the optimiser.
    """

    mean: Tensor
    matrix: Tensor
    log_det: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("matrix", torch.eye(channels))
        self.register_buffer("log_det", torch.zeros(()))

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        rows = as_rows(x).double()
        variances, axes = torch.linalg.eigh(rows.T.cov(correction=0))
        # Few rows underestimate the narrow axes.
        variances = variances.clamp_min(0) + (rows.shape[1] / len(rows)) ** 2 + 1e-6
        self.mean.copy_(rows.mean(0).view_as(self.mean))
        self.matrix.copy_((axes * variances.rsqrt()).T.flip(0))
        self.log_det.copy_(-0.5 * variances.log().sum())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return mix_channels(self.matrix, x - self.mean), self.log_det

    def inverse(self, y: Tensor) -> Tensor:
        return mix_channels(self.matrix.double().inverse().to(y.dtype), y) + self.mean


@stock
class InvertibleConv(nn.Module):
    """A 1x1 convolution W = P L (U + diag(s)), whose determinant is the product of s."""

    permutation: Tensor
    sign: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        rotation = torch.linalg.qr(torch.randn(channels, channels)).Q
        permutation, lower, upper = torch.linalg.lu(rotation)
        self.register_buffer("permutation", permutation.contiguous())
        self.register_buffer("sign", upper.diagonal().sign())
        self.triangles = nn.Parameter((lower.tril(-1) + upper.triu(1)).contiguous())
        self.log_diagonal = nn.Parameter(upper.diagonal().abs().log())

    @torch.no_grad()
    def start_as_identity(self) -> None:
        self.permutation.copy_(torch.eye(len(self.sign)))
        self.sign.fill_(1)
        self.triangles.zero_()
        self.log_diagonal.zero_()

    def matrix(self) -> Tensor:
        return lu_matrix(self.permutation, self.triangles, self.sign * self.log_diagonal.exp())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return mix_channels(self.matrix(), x), self.log_diagonal.sum()

    def inverse(self, y: Tensor) -> Tensor:
        return mix_channels(self.matrix().double().inverse().to(y.dtype), y)


@stock
class AffineCoupling(nn.Module):
    """Shifts and scales the second half of the channels by a `network` of the first half.

    `bound` turns its output into a log-scale. A network that outputs zeros gives the identity.
    With `clips`, the network sees its input clipped to ±3. Else a large value makes a large shift
    and scale, these make a larger value, and a few steps that can expand make it overflow.
    """

    def __init__(
        self, channels: int, network: nn.Module, bound: nn.Module | None = None, clips: bool = False
    ) -> None:
        super().__init__()
        self.sizes, self.clips = [channels // 2, channels - channels // 2], clips
        self.network, self.bound = network, SigmoidBound() if bound is None else bound

    def _shift_and_log_scale(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        seen = kept.clamp(-_CLIP, _CLIP) if self.clips else kept
        shift, s = self.network(seen).to(kept.dtype).chunk(2, dim=1)
        return shift, self.bound(s)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kept, changed = x.split(self.sizes, dim=1)
        shift, log_scale = self._shift_and_log_scale(kept)
        return torch.cat([kept, (changed + shift) * log_scale.exp()], dim=1), log_scale.sum(1)

    def inverse(self, y: Tensor) -> Tensor:
        kept, changed = y.split(self.sizes, dim=1)
        shift, log_scale = self._shift_and_log_scale(kept)
        return torch.cat([kept, changed * (-log_scale).exp() - shift], dim=1)


class MaskedCoupling(AffineCoupling):
    """Shifts and scales the values outside a `mask` by a `network` of those inside it.

    `mask` maps a shape (channels, height, width) to booleans that broadcast to it. The network sees
    all channels, with zeros outside the mask, and gives a shift and a scale for each.
    """

    def __init__(self, mask: Callable[[torch.Size], Tensor], network: nn.Module) -> None:
        super().__init__(0, network)
        self.mask = mask

    def _masked(self, x: Tensor) -> tuple[Tensor, Tensor]:
        is_kept = self.mask(x.shape[1:]).to(x.device, torch.bool)
        shift, log_scale = self._shift_and_log_scale(x * is_kept)
        return shift * ~is_kept, log_scale * ~is_kept

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = self._masked(x)
        return (x + shift) * log_scale.exp(), log_scale.sum(1)

    def inverse(self, y: Tensor) -> Tensor:
        shift, log_scale = self._masked(y)
        return y * (-log_scale).exp() - shift


class Gaussian(nn.Module):
    """A learned diagonal Gaussian prior, written as the affine map that standardises it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(shape))
        self.log_std = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_det = -self.log_std.sum(0).expand(x.shape[0], *x.shape[2:])
        return (x - self.mean) * (-self.log_std).exp(), log_det

    def inverse(self, z: Tensor) -> Tensor:
        return z * self.log_std.exp() + self.mean


class SplitPrior(nn.Module):
    """The Gaussian prior of the channels that a level splits off, given those that it keeps."""

    limit: float | None = None  # of the log-deviation, where a spike in the input could overflow it

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.network = zeroed(nn.Conv2d(channels, 2 * channels, 3, padding=1))

    def _mean_and_log_std(self, kept: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(kept.device.type, enabled=False):
            mean, log_std = self.network(kept).chunk(2, dim=1)
        return mean, self.limit * (log_std / self.limit).tanh() if self.limit else log_std

    def forward(self, x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._mean_and_log_std(kept)
        return (x - mean) * (-log_std).exp(), -log_std.sum(1)

    def inverse(self, z: Tensor, kept: Tensor) -> Tensor:
        mean, log_std = self._mean_and_log_std(kept)
        return z * log_std.exp() + mean


def zeroed(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
