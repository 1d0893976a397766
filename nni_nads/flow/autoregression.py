"""An autoregressive step, which ends a level: it predicts each position from those before it.

A coupling sees only the other half of the channels, and so leaves neighbouring latents alike in
size. One pass still gives the density; only drawing a sample takes many.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import zeroed

_LIMIT = 4.0  # of the log-scale
# The tails start light, or every coupling would expand at once to make up for them, and blow up.
_LIGHT = 3.0


class MaskedConv(nn.Module):
    """Predicts a shift, a log-scale and a weight of the tails for each channel of a `shape`.

    It knows its row and column. It sees the 3x3 positions around in `given` other channels, and in
    its own only the four of those that come earlier in reading order.
    """

    mask: Tensor

    def __init__(self, given: int, shape: Sequence[int], width: int = 64) -> None:
        super().__init__()
        channels, rows, columns = shape
        mask = torch.ones(2, given + channels, 9)
        mask[:, given:, 4:] = 0
        self.register_buffer("mask", mask.view(-1, 3, 3), persistent=False)
        self.stem = nn.Conv2d(len(self.mask), width, 3)
        self.by_row = nn.Parameter(torch.zeros(width, rows, 1))
        self.by_column = nn.Parameter(torch.zeros(width, 1, columns))
        self.hidden = nn.Conv2d(width, width, 1)
        self.head = zeroed(nn.Conv2d(width, 3 * channels, 1))

    def features(self, x: Tensor) -> Tensor:
        """Return the first layer's output, whose channels respond to patterns of the data."""
        seen = torch.cat([x, x.abs()], dim=1)  # a scale follows its neighbours' sizes
        linear = F.conv2d(seen, self.stem.weight * self.mask, self.stem.bias, padding=1)
        return linear + (self.by_row + self.by_column)

    def forward(self, x: Tensor) -> Tensor:
        linear = self.features(x)
        hidden = linear + _pointwise(self.hidden, linear.relu()).relu()
        shift, log_scale, tails = _pointwise(self.head, hidden).to(x.dtype).chunk(3, dim=1)
        log_scale, tails = _LIMIT * (log_scale / _LIMIT).tanh(), (tails - _LIGHT).sigmoid()
        return torch.stack([shift, log_scale, tails], dim=1)


def _pointwise(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """Apply a 1x1 convolution as a matrix product, which is faster at these sizes."""
    assert layer.bias is not None
    weight = layer.weight.flatten(1).expand(x.shape[0], -1, -1)
    return torch.baddbmm(layer.bias[:, None], weight, x.flatten(2)).unflatten(2, x.shape[2:])


class NoContext(nn.Module):
    """Predicts zeros, which make the step the identity."""

    def __init__(self, given: int, shape: Sequence[int]) -> None:
        super().__init__()
        self.given = given

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(x[:, self.given :])] * 3, dim=1)


Contexts = Mapping[str, Callable[[int, Sequence[int]], nn.Module]]
CONTEXTS: Contexts = {"masked_conv": MaskedConv, "zero": NoContext}


class Autoregression(nn.Module):
    """Maps x to u = (x + shift) * scale, and u to u / (1 + tails * u²)^¼, by a `context`.

    So normal latents stand for values with Laplace's tails. A weighted sum of contexts is a context
    too, which makes a relaxed choice among them an exact density.
    """

    def __init__(self, context: nn.Module) -> None:
        super().__init__()
        self.context = context

    def _predicted(self, x: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        return self.context(torch.cat([given, x], dim=1)).unbind(1)

    def features(self, x: Tensor, given: Tensor) -> Tensor | None:
        """Return what the context sees in `x`, if it is a network that tells."""
        features = getattr(self.context, "features", None)
        return features and features(torch.cat([given, x], dim=1))

    def forward(self, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale, tails = self._predicted(x, given)
        u = (x + shift) * log_scale.exp()
        excess = tails * u.square()
        log_damping = -0.25 * (1 + excess).log()
        log_slope = log_scale + (1 + excess / 2).log() + 5 * log_damping
        return u * log_damping.exp(), log_slope.sum(1)

    def inverse(self, z: Tensor, given: Tensor) -> Tensor:
        """Invert one diagonal of positions at a time, each of which needs only earlier ones."""
        rows, columns = (torch.arange(side, device=z.device) for side in z.shape[2:])
        x, turns = torch.zeros_like(z), 2 * rows[:, None] + columns
        for turn in range(int(turns.max()) + 1):
            shift, log_scale, tails = self._predicted(x, given)
            half = tails * z.square() / 2
            u = z * (half + (half.square() + 1).sqrt()).sqrt()
            x = torch.where(turns == turn, u * (-log_scale).exp() - shift, x)
        return x
