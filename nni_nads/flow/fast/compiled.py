"""A cell as one call of the compiled kernel, for float32 on the CPU."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from ..operations import AveragePool, MaxPool, Projection, SeparableConv, Zero
from . import build
from .mixture import Mixture, mixture_of

_KINDS = {nn.Identity: 0, AveragePool: 1, MaxPool: 2, Projection: 3, SeparableConv: 4}
_FILTERS = {(3, 1), (3, 2), (5, 1), (5, 2)}  # (size, dilation)


def cell(x: Tensor, stems: nn.ModuleList, edges: nn.ModuleList, head: nn.Conv2d) -> Tensor | None:
    """What `Cell.forward` gives, or None where the kernel does not apply."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32:
        return None
    mixtures = [mixture_of(edge) for edge in edges]
    if head.in_channels % 16 or not all(map(_is_supported, mixtures)) or build.kernel() is None:
        return None

    # The head runs as the adjoint of a convolution, which wants its filters mirrored.
    weights = [*stems.parameters(), head.weight.transpose(0, 1).flip(2, 3)]
    table, columns = [], []
    operations = [(edge, op) for edge, mixture in enumerate(mixtures) for op in mixture.operations]
    for column, (edge, op) in enumerate(operations):
        if not isinstance(op, Zero):
            table += [edge, _KINDS[type(op)], *_filter(op)]
            columns.append(column)
            weights += op.parameters()

    mix = _mix(mixtures)[:, columns]
    if len(x) % len(mix):
        return None
    sizes = [len(x), len(mix), x.shape[1], head.out_channels, *x.shape[2:], head.in_channels]
    sizes += [head.kernel_size[0], len(columns), torch.get_num_threads()]
    y = _Cell.apply(
        sizes, table, torch.is_grad_enabled(), x.contiguous(), mix.contiguous(), *weights
    )
    return y + head.bias[:, None, None]  # type: ignore[index]


def _filter(operation: nn.Module) -> tuple[int, int]:
    return (operation.size, operation.dilation) if isinstance(operation, SeparableConv) else (3, 1)


def _is_supported(mixture: Mixture) -> bool:
    return mixture.is_known() and all(_filter(op) in _FILTERS for op in mixture.operations)


def _mix(mixtures: list[Mixture]) -> Tensor:
    draws = max((len(weights) for _, weights in mixtures if weights is not None), default=1)
    one = torch.ones(draws, 1)
    return torch.cat([one if w is None else w.float().expand(draws, -1) for _, w in mixtures], 1)


def _call(function: str, sizes: list[int], table: list[int], *tensors: Tensor | None) -> None:
    integers = [(ctypes.c_int * len(values))(*values) for values in (sizes, table)]
    pointers = [ctypes.c_void_p(None if t is None else t.data_ptr()) for t in tensors]
    getattr(build.kernel(), function)(*integers, *pointers)


class _Cell(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sizes: list[int],
        table: list[int],
        trains: bool,
        x: Tensor,
        mix: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        images, _, _, outputs, rows, columns, width, *_ = sizes
        flat = torch.cat([weight.reshape(-1) for weight in weights]).float()
        nodes = x.new_empty(images, 2, rows * columns, width) if trains else None
        y = x.new_empty(images, outputs, rows, columns)
        _call("cell_forward", sizes, table, flat, x, mix, nodes, y)
        ctx.layout, ctx.shapes = (sizes, table), [weight.shape for weight in weights]
        ctx.save_for_backward(flat, x, mix, nodes)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        flat, x, mix, nodes = ctx.saved_tensors
        dx, d_flat = torch.empty_like(x), torch.zeros_like(flat)
        d_mix = x.new_zeros(len(mix), len(x) // len(mix), mix.shape[1])
        sizes, table = ctx.layout
        _call(
            "cell_backward", sizes, table, flat, x, mix, nodes, dy.contiguous(), dx, d_mix, d_flat
        )
        parts = d_flat.split([shape.numel() for shape in ctx.shapes])
        d_weights = [part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True)]
        return None, None, None, dx, d_mix.sum(1), *d_weights
