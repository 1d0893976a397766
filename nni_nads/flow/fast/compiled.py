"""Runs a cell, or all steps of a level, as one call of the C++ kernel (float32, on the CPU)."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...common.mixture import Mixture
from ..bounds import SigmoidBound, TanhBound
from ..operations import AveragePool, DenseConv, MaxPool, Projection, SeparableConv, Zero
from ..stock import is_stock
from . import build
from .known import is_convolution, known_mixture

_BOUNDS = [SigmoidBound, TanhBound]
_KINDS = [*_BOUNDS, nn.Identity, AveragePool, MaxPool, Projection, DenseConv, SeparableConv]
_FILTERS = {(3, 1), (3, 2), (5, 1), (5, 2)}  # (size, dilation)


class Job(NamedTuple):
    """The arguments of one kernel call: sizes, operations and weights, as in kernel/weights.h."""

    library: ctypes.CDLL
    sizes: list[int]
    candidates: list[int]
    weights: list[Tensor]
    mix: Tensor
    outputs: int
    threads: int
    trains: bool

    def cell(self, x: Tensor) -> Tensor:
        """Compute what `Cell.forward` does."""
        return _Cell.apply(self, x.contiguous(), self.mix, *self.weights)

    def steps(self, x: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Run a level's steps: for each, its matrix in `maps` and then its coupling.

        Returns:
            The output, and the couplings' log-determinant at each position.
        """
        return _Steps.apply(self, x.contiguous(), self.mix, maps.contiguous(), *self.weights)

    def call(self, function: str, *arguments: Tensor | Sequence[Tensor] | None) -> int:
        integers = [(ctypes.c_int * len(row))(*row) for row in (self.sizes, self.candidates)]
        return getattr(self.library, function)(*integers, *map(_pointer, arguments))


def job_for(
    x: Tensor, cells: Sequence[Any], bounds: Sequence[nn.Module] = (), clips: bool = False
) -> Job | None:
    """Describe running `cells` on inputs like `x`, or return None if the kernel cannot do it.

    To run whole steps, pass the `bounds` of their couplings too, and whether they all clip.
    """
    if torch.compiler.is_compiling() or x.ndim != 4 or not _is_readable(x):
        return None
    if not is_stock(head := cells[0].head, nn.Conv2d):
        return None
    inputs, (outputs, width, size, _) = x.shape[1], head.weight.shape
    if width % 16 or size not in (1, 3):
        return None

    weights: list[Tensor] = []
    candidates, mixtures, columns = [], [], []
    for index, cell in enumerate(cells):
        if not _is_known(cell, inputs, outputs, width, size):
            return None
        for layer in (*cell.stems, cell.head):
            weights += layer.weight, layer.bias
        for edge, layer in enumerate([*cell.edges, *bounds[index : index + 1]]):
            mixture = known_mixture(layer, width)
            if not mixture or not _FILTERS.issuperset(map(_filter, mixture.operations)):
                return None
            mixtures.append(mixture)
            for operation in mixture.operations:
                if (type(operation) in _BOUNDS) != (edge == len(cell.edges)):
                    return None
                columns.append(not isinstance(operation, Zero))
                if columns[-1]:
                    candidates += [index, edge, _KINDS.index(type(operation)), *_filter(operation)]
                    weights += _weights(operation)

    if not all(map(_is_readable, weights)):
        return None
    mix, threads = _mix(mixtures, columns), torch.get_num_threads()
    rounded = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    if len(x) % len(mix) or (library := build.kernel(rounded)) is None:
        return None
    sizes = [len(x), len(mix), *x.shape[2:], inputs, outputs, width, size]
    sizes += [len(cells), mix.shape[1], threads, clips]
    weights = [weight.contiguous() for weight in weights]
    return Job(library, sizes, candidates, weights, mix, outputs, threads, torch.is_grad_enabled())


def _is_readable(tensor: Tensor) -> bool:
    """Return whether the kernel can read the tensor's raw memory as CPU float32 values."""
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and tensor.is_cpu and tensor.dtype == torch.float32


def _is_known(cell: Any, inputs: int, outputs: int, width: int, size: int) -> bool:
    """Return whether the cell's convolutions and edge count are as kernel/cell.h expects."""
    return (
        (len(cell.stems), len(cell.edges)) == (2, 5)
        and all(is_convolution(stem, inputs, width, size, bias=True) for stem in cell.stems)
        and is_convolution(cell.head, width, outputs, size, bias=True)
    )


def _filter(operation: nn.Module) -> tuple[int, int]:
    return (operation.size, operation.dilation) if isinstance(operation, SeparableConv) else (3, 1)


def _weights(operation: nn.Module) -> list[Tensor]:
    if isinstance(operation, SeparableConv):
        return [operation.depthwise.weight, operation.pointwise.weight]
    if isinstance(operation, DenseConv):
        return [operation.pointwise.weight]
    return [operation.weight] if isinstance(operation, Projection) else []


def _mix(mixtures: Sequence[Mixture], columns: Sequence[bool]) -> Tensor:
    """Return the candidates' weights as (draws, candidates), keeping only the given `columns`."""
    draws = max((len(weights) for _, weights, _ in mixtures if weights is not None), default=0)
    if not draws:
        return torch.ones(1, sum(columns))
    one = torch.ones(draws, 1)
    parts = [one if w is None else w if len(w) == draws else w * one for _, w, _ in mixtures]
    return torch.cat(parts, 1).float()[:, torch.tensor(columns)].contiguous()


def _pointer(value: Tensor | Sequence[Tensor] | None) -> Any:
    if value is None:
        return None
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return (ctypes.c_void_p * len(value))(*map(Tensor.data_ptr, value))


def _by_image(mix: Tensor, images: int, is_needed: bool) -> Tensor | None:
    """Allocate each image's gradient of `mix`, which is later summed within each draw."""
    return mix.new_zeros(len(mix), images // len(mix), mix.shape[1]) if is_needed else None


class _Cell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, x: Tensor, mix: Tensor, *weights: Tensor) -> Tensor:
        tape = x.new_empty(len(x), job.call("cell_tape")) if job.trains else None
        y = x.new_empty(len(x), job.outputs, *x.shape[2:])
        job.call("cell_forward", weights, mix, x, tape, y)
        ctx.job = job
        ctx.save_for_backward(x, tape, mix, *weights)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, tape, mix, *weights = ctx.saved_tensors
        dx, *d_weights = map(torch.empty_like, (x, *weights))
        d_mix = _by_image(mix, len(x), ctx.needs_input_grad[2])
        ctx.job.call("cell_backward", weights, mix, x, tape, dy.contiguous(), dx, d_mix, d_weights)
        return None, dx, None if d_mix is None else d_mix.sum(1), *d_weights


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: Job, x: Tensor, mix: Tensor, maps: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        tape = x.new_empty(len(x), job.call("steps_tape")) if job.trains else None
        y, log_det = torch.empty_like(x), x.new_empty(len(x), *x.shape[2:])
        job.call("steps_forward", weights, mix, maps, x, tape, y, log_det)
        ctx.job = job
        ctx.save_for_backward(tape, mix, maps, *weights)
        return y, log_det

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_log_det: Tensor) -> tuple[Tensor | None, ...]:
        tape, mix, maps, *weights = ctx.saved_tensors
        dy, d_log_det = dy.contiguous(), d_log_det.contiguous()
        dx, *d_weights = map(torch.empty_like, (dy, *weights))
        d_mix = _by_image(mix, len(dy), ctx.needs_input_grad[2])
        d_maps = maps.new_zeros(ctx.job.threads, *maps.shape)
        gradients = (dx, d_mix, d_maps, d_weights)
        ctx.job.call("steps_backward", weights, mix, maps, tape, dy, d_log_det, *gradients)
        return None, dx, None if d_mix is None else d_mix.sum(1), d_maps.sum(0), *d_weights
