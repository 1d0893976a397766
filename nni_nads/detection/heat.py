"""From an ensemble's mean map to heat, at the size that is asked for."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import HeatSpec

_COLDEST = 50.0  # deviations under the mean, whose exponential float32 still holds


def with_surround(heat: Tensor, spec: HeatSpec) -> Tensor:
    """A wide mean, and what stands out of it. A wide fault may show at its edges alone."""

    def weights(length: int) -> Tensor:
        positions = torch.arange(length).to(heat)
        return (-0.5 * ((positions[:, None] - positions) / spec.surround).square()).softmax(1)

    # A thin hot edge would drown in a plain mean. Uncapped, one spot would heat the whole photo.
    soft = heat.clamp(-_COLDEST, spec.cap).exp()
    return torch.maximum((weights(heat.shape[1]) @ soft @ weights(heat.shape[2]).T).log(), heat)


def resampled(heat: Tensor, size: Sequence[int]) -> Tensor:
    """Shrinking keeps the maxima, or a small defect would be averaged away."""
    if torch.compiler.is_compiling():
        heat = _shrunk(_shrunk(heat.mT, size[1]).mT, size[0])
    elif heat.shape[1:] != (fewer := (min(heat.shape[1], size[0]), min(heat.shape[2], size[1]))):
        heat = F.adaptive_max_pool2d(heat, fewer)
    return F.interpolate(heat[:, None], size, mode="bilinear")[:, 0]


def _shrunk(heat: Tensor, most: int) -> Tensor:
    """Adaptive max pooling of the rows, which ONNX lacks where both of their numbers are free."""
    old = heat.shape[1]
    new: Any = torch.sym_min(old, most)
    edges = torch.arange(new + 1) * old
    first, last = edges[:-1] // new, (edges[1:] - 1) // new
    rows = torch.minimum(first[:, None] + torch.arange(old // new + 2), last[:, None])
    return heat[:, rows].amax(2)
