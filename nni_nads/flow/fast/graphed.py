"""Trains a level's steps on CUDA graphs, since Python starts a small kernel slower than it runs.

The backward graph repeats the forward pass. So neither graph keeps anything between calls, and a
flow may run any number of times before its gradients are taken.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.func import functional_call

from ..chain import Chain
from ..stock import is_stock

_REPEATS = 3  # calls in a row that must be alike before they are recorded


class _Graph:
    """A function of tensors, recorded once and then replayed on new values."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], *examples: Tensor) -> None:
        self.inputs, self.graph = [x.detach().clone() for x in examples], torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*self.inputs)  # cuDNN and cuBLAS cannot set themselves up while recorded
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = list(function(*self.inputs))

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return torch._foreach_mul(self.outputs, 1)  # copies, which the next replay leaves alone


class _Graphs(NamedTuple):
    forward: _Graph
    backward: _Graph


@dataclass
class _History:
    """The graphs of one level, and what its latest calls were like."""

    graphs: _Graphs | None = None
    recorded: Hashable = None
    latest: Hashable = None
    repeats: int = 0


_histories: WeakKeyDictionary[Chain, _History] = WeakKeyDictionary()  # graphs cannot be copied


def replayed(steps: Chain, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Compute what `Chain.forward` does, or return None if no graph serves this call."""
    kinds = []
    for layer in islice(steps.modules(), 1, None):
        if not is_stock(layer):  # it might branch in Python, which a replay would skip
            return None
        kinds.append(type(layer))
    weights, history = list(steps.parameters()), _histories.setdefault(steps, _History())
    addresses = map(Tensor.data_ptr, [*weights, *steps.buffers()])
    call = (x.shape, x.dtype, _autocast_dtype(), *kinds, *addresses)
    history.latest, history.repeats = call, 1 + history.repeats * (call == history.latest)
    if call != history.recorded and history.repeats >= _REPEATS:
        with torch.cuda.device(x.device):
            history.recorded, history.graphs = call, _record(Chain(steps), x)
    return _Replay.apply(history.graphs, x, *weights) if call == history.recorded else None


def _autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def _record(chain: Chain, x: Tensor) -> _Graphs:
    # They share the weights' memory, but not their place in a graph of autograd's that is alive.
    weights = {name: w.detach().requires_grad_() for name, w in chain.named_parameters()}
    dtype = _autocast_dtype()

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
            return functional_call(chain, weights, x)

    def gradients(x: Tensor, *of_outputs: Tensor) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_(), *weights.values()]
        found = torch.autograd.grad(run(inputs[0]), inputs, of_outputs, materialize_grads=True)
        return [gradient.contiguous() for gradient in found]

    with torch.autocast("cuda", enabled=False):
        forward = _Graph(torch.no_grad()(run), x)
        return _Graphs(forward, _Graph(gradients, x, *forward.outputs))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.graphs = graphs
        ctx.save_for_backward(x, *weights)  # so that autograd notices a change to any
        return tuple(graphs.forward(x))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.graphs.backward(ctx.saved_tensors[0], *of_outputs)
