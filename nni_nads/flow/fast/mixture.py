"""What the fast paths know of an edge: a weighted sum of operations."""

from collections.abc import Sequence
from functools import singledispatch
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..operations import AveragePool, MaxPool, Projection, SeparableConv, Zero

_KNOWN = {Zero, nn.Identity, AveragePool, MaxPool, Projection, SeparableConv}


class Mixture(NamedTuple):
    operations: Sequence[nn.Module]
    weights: Tensor | None  # (draws, operations); None for a lone operation

    def is_known(self) -> bool:
        # Exact types: a subclass may compute anything.
        return all(type(operation) in _KNOWN for operation in self.operations)


@singledispatch
def mixture_of(edge: nn.Module) -> Mixture:
    """What `edge` computes now. A strategy's mixed layer registers its own answer."""
    return Mixture([edge], None)


def merged(x: Tensor, operations: Sequence[nn.Module], weights: Tensor) -> Tensor:
    """sum_k weights[m, k] * operations[k](x[m]) for known operations, on any device.

    `zero` costs nothing, the convolutions share one ReLU, and all pointwise convolutions and their
    weighted sum are one matrix product for each draw.
    """
    x = x.contiguous(memory_format=torch.channels_last)
    draws, width = len(weights), x.shape[1]

    def as_rows(tensor: Tensor) -> Tensor:
        return tensor.permute(0, 2, 3, 1).reshape(draws, -1, width)

    activated = F.relu(x)
    total = torch.zeros_like(as_rows(x))
    for operation, weight in zip(operations, weights.T[..., None, None].to(x.dtype), strict=True):
        if isinstance(operation, SeparableConv):
            matrices = weight * operation.pointwise.weight.flatten(1).T
            total = torch.baddbmm(total, as_rows(operation.depthwise(activated)), matrices)
        elif isinstance(operation, Projection):
            total = torch.baddbmm(total, as_rows(x), weight * operation.weight.flatten(1).T)
        elif not isinstance(operation, Zero):
            total = torch.addcmul(total, weight, as_rows(operation(x)))
    return total.view(len(x), *x.shape[2:], width).permute(0, 3, 1, 2)
