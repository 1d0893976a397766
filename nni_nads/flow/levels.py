"""One level of a multi-scale flow: a squeeze, its steps, and the split that makes latents."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .autoregression import Autoregression
from .base import Latent
from .chain import Chain
from .layers import Gaussian, PrincipalAxes, SplitPrior
from .steps import GlowStep, Steps


class Margin(nn.Module):
    """Splits off the last row or column of an odd-sized input, which a 2x2 squeeze cannot take."""

    outside: Tensor

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height - height % 2, width - width % 2
        outside = torch.ones(height, width, dtype=torch.bool)
        outside[: self.height, : self.width] = False
        self.register_buffer("outside", outside.flatten().nonzero()[:, 0], persistent=False)
        self.padding = (0, width % 2, 0, height % 2)
        self.prior = Gaussian(channels, 1, len(self.outside))

    def forward(self, x: Tensor, log_det: Tensor) -> tuple[Tensor, Tensor, Latent]:
        z, prior_log_det = self.prior(x.flatten(2)[:, :, None, self.outside])
        margin_log_det = prior_log_det + log_det.flatten(1)[:, None, self.outside]
        x, log_det = (tensor[..., : self.height, : self.width] for tensor in (x, log_det))
        return x, log_det, Latent(z, margin_log_det, covers_image=False)

    def inverse(self, inside: Tensor, z: Tensor) -> Tensor:
        x = F.pad(inside, self.padding)
        return x.flatten(2).index_copy(2, self.outside, self.prior.inverse(z)[:, :, 0]).view_as(x)


class Level(nn.Module):
    """One level of Glow: a squeeze, the steps, and a split that makes half the channels latent.

    At the last level all channels become latent.
    """

    def __init__(
        self,
        shape: Sequence[int],
        depth: int,
        last: bool,
        coupling: Callable[[int, int], nn.Module],
    ) -> None:
        super().__init__()
        channels, height, width = shape
        self.margin = Margin(*shape) if height % 2 or width % 2 else None
        self.steps = Steps(GlowStep(4 * channels, coupling(k, 4 * channels)) for k in range(depth))
        self.axes: PrincipalAxes | None = None
        self.autoregression: Autoregression | None = None
        self.last = last
        self.prior = (
            Gaussian(4 * channels, height // 2, width // 2) if last else SplitPrior(2 * channels)
        )

    def forward(self, x: Tensor, log_det: Tensor) -> tuple[Tensor, list[Latent]]:
        """Return the channels for the next level, and the latents that this level splits off.

        `log_det`, of shape (batch, height, width), comes from earlier layers and is added to those
        latents.
        """
        latents = []
        if self.margin is not None:
            x, log_det, margin = self.margin(x, log_det)
            latents.append(margin)
        x, log_det = F.pixel_unshuffle(x, 2), F.pixel_unshuffle(log_det[:, None], 2).sum(1)
        inputs, axes_log_det = (x, 0) if self.axes is None else self.axes(x)
        x, steps_log_det = self.steps(inputs)
        log_det = log_det + axes_log_det + steps_log_det
        if self.last:
            z, prior_log_det = self.prior(x)
        else:
            x, leaving = x.chunk(2, dim=1)
            z, prior_log_det = self.prior(leaving, x)
        log_det, features = log_det + prior_log_det, None
        if self.autoregression is not None:
            if not torch.is_grad_enabled():  # only a score reads them
                features = self.autoregression.features(z, self._given(x))
            z, last_log_det = self.autoregression(z, self._given(x))
            log_det = log_det + last_log_det
        return x, [*latents, Latent(z, log_det, inputs=inputs, features=features)]

    def _given(self, kept: Tensor) -> Tensor:
        """Return the channels that the latents are predicted from: at the last level, none."""
        return kept[:, :0] if self.last else kept

    def inverse(self, kept: Tensor, zs: list[Tensor]) -> Tensor:
        """Invert the level, popping its latents from the end of `zs`."""
        z = zs.pop()
        if self.autoregression is not None:
            z = self.autoregression.inverse(z, self._given(kept))
        if isinstance(self.prior, Gaussian):
            x = self.prior.inverse(z)
        else:
            x = torch.cat([kept, self.prior.inverse(z, kept)], dim=1)
        # A frozen `Repeat` of steps is a plain Sequential.
        steps = Chain(self.steps) if isinstance(self.steps, nn.Sequential) else self.steps
        x = steps.inverse(x)
        x = F.pixel_shuffle(x if self.axes is None else self.axes.inverse(x), 2)
        return x if self.margin is None else self.margin.inverse(x, zs.pop())
