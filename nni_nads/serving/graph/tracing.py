"""A detector's own torch code as a part of the graph."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx
import torch
from onnxscript import opset20
from torch import Tensor, nn

from ...errors import NadsError
from .builder import OPSET, Value


def _log_sigmoid(x: Any) -> Any:
    """The exporter's own takes the logarithm of a sigmoid that has rounded to zero."""
    return opset20.Neg(opset20.Softplus(opset20.Neg(x)))


_EXACT: dict[Any, Any] = {torch.ops.aten.log_sigmoid.default: _log_sigmoid}


class Argument(NamedTuple):
    value: Value
    example: Tensor
    free: Sequence[int] = ()  # the axes whose length may be another


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Sequence[Tensor]], owner: nn.Module) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def traced(
    function: Callable[..., Sequence[Tensor]], owner: nn.Module, arguments: Sequence[Argument]
) -> list[Value]:
    """The results of `function`, whose weights `owner` holds."""
    examples = tuple(own.example for own in arguments)
    free = tuple(dict.fromkeys(own.free, torch.export.Dim.DYNAMIC) for own in arguments)
    try:
        with _quiet(), torch.no_grad():
            module = _Function(function, owner).eval()
            program = torch.export.export(module, examples, dynamic_shapes=(free,), strict=False)
            converted = torch.onnx.export(
                program, opset_version=OPSET, verbose=False, custom_translation_table=_EXACT
            )
    except Exception as error:  # the tracer has many kinds, and a plugin's code may meet any
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise NadsError(f"This detector cannot be written as ONNX: {cause}") from error
    assert converted is not None
    model: onnx.ModelProto = converted.model_proto
    return arguments[0].value.graph.inlined(model, *(own.value for own in arguments))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter tells much that asks nothing of a user."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
