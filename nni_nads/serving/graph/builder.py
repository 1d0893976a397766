"""Writing an ONNX graph as Python expressions."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxscript import optimizer

OPSET = 20
_IR_VERSION = 10


class Value:
    """A tensor of the graph. A number beside it in an operator is taken as a float64."""

    def __init__(self, graph: "Builder", name: str) -> None:
        self.graph, self.name = graph, name

    def _with(self, kind: str, other: Any, swapped: bool = False) -> "Value":
        operands = [self, other if isinstance(other, Value) else np.float64(other)]
        return self.graph.node(kind, *operands[:: -1 if swapped else 1])

    __add__ = __radd__ = partialmethod(_with, "Add")
    __sub__, __rsub__ = partialmethod(_with, "Sub"), partialmethod(_with, "Sub", swapped=True)
    __mul__ = __rmul__ = partialmethod(_with, "Mul")
    __truediv__, __lt__ = partialmethod(_with, "Div"), partialmethod(_with, "Less")
    at_most, at_least = partialmethod(_with, "Min"), partialmethod(_with, "Max")

    def to(self, dtype: Any) -> "Value":
        return self.graph.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def truncated(self) -> "Value":
        return self.to(np.int64).to(np.float64)

    def length(self, axis: int) -> "Value":
        return self.graph.Gather(self.graph.Shape(self), axis).to(np.float64)

    def take(self, indices: "Value", axis: int = 0) -> "Value":
        return self.graph.Gather(self, indices.to(np.int64), axis=axis)

    def column(self) -> "Value":
        return self.graph.Unsqueeze(self, [-1])


class Builder:
    """`graph.Sqrt(x)` adds that operator. All counts and places are float64 until they are used."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: dict[str, TensorProto] = {}
        self.numbers = itertools.count()

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return partial(self.node, kind)

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        output = self._new()
        names = [self.constant(x).name for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [output.name], **attributes))
        return output

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Value:
        self.inputs.append(_declared(name, dtype, shape))
        return Value(self, name)

    def constant(self, value: Any) -> Value:
        """Named by its content, so that a backbone at two scales is stored once."""
        if isinstance(value, Value):
            return value
        tensor = numpy_helper.from_array(np.asarray(value))
        tensor.name = f"c{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:24]}"
        return Value(self, self.constants.setdefault(tensor.name, tensor).name)

    def range(self, count: Any) -> Value:
        return self.Range(0.0, self.constant(count).to(np.float64), 1.0)

    def shape(self, *lengths: Any) -> Value:
        return self.Concat(*(self.constant(n).to(np.int64).column() for n in lengths), axis=0)

    def stacked(self, count: Value, body: Callable[[Value], Sequence[Value]]) -> list[Value]:
        """`body` of 0, 1, ... in turn, with each of its results stacked on a new first axis."""
        return self._loop(count, [], body)

    def summed(self, count: Value, start: Value, term: Callable[[Value], Value]) -> Value:
        return self._loop(count, [start], lambda k, total: [total + term(k)])[0]

    def inlined(self, model: onnx.ModelProto, *inputs: Value) -> list[Value]:
        own = onnx.compose.add_prefix_graph(model.graph, f"{self._new().name}_")
        known = {x.name: value.name for x, value in zip(own.input, inputs, strict=True)}
        known |= {x.name: self.constant(numpy_helper.to_array(x)).name for x in own.initializer}
        for node in own.node:
            node.input[:] = [known.get(name, name) for name in node.input]
            del node.metadata_props[:]  # stack traces, with this machine's paths
            self.nodes.append(node)
        return [Value(self, known.get(output.name, output.name)) for output in own.output]

    def model(self, outputs: Mapping[str, tuple[Value, Any, Sequence[str]]]) -> onnx.ModelProto:
        """Given each output's value, type and shape."""
        for name, (value, *_) in outputs.items():
            self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        declared = [_declared(name, dtype, shape) for name, (_, dtype, shape) in outputs.items()]
        constants = list(self.constants.values())
        graph = helper.make_graph(self.nodes, "detector", self.inputs, declared, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        optimizer.remove_unused_nodes(model)  # ONNX Runtime would warn of each unused constant
        return model

    def _loop(
        self, count: Value, carried: list[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        outer, self.nodes = self.nodes, []
        turn, going, *state = (self._new() for _ in range(2 + len(carried)))
        results = [self.Identity(x) for x in (going, *body(turn.to(np.float64), *state))]
        inputs = [_declared(turn.name, np.int64, []), _declared(going.name, bool, [])]
        inputs += [helper.make_empty_tensor_value_info(x.name) for x in state]
        outputs = [helper.make_empty_tensor_value_info(x.name) for x in results]
        graph, self.nodes = helper.make_graph(self.nodes, turn.name, inputs, outputs), outer
        given = [x.name for x in (count.to(np.int64), self.constant(True), *carried)]
        values = [self._new() for _ in results[1:]]
        self.nodes.append(helper.make_node("Loop", given, [x.name for x in values], body=graph))
        return values

    def _new(self) -> Value:
        return Value(self, f"v{next(self.numbers)}")


def _declared(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)
