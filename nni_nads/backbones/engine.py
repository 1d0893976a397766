"""A transformer's blocks on ONNX Runtime: the fast path on a CPU, in float32 or int8."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import NadsError
from ..files import cache_folder, write_bytes

# ONNX Runtime reports to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LAYERS = ("ask", "answer", "widen", "narrow")
# Seven bits. With eight, a CPU without VNNI overflows its sums, and gives other features.
_LARGEST_WEIGHT = 63

_sessions: WeakKeyDictionary[nn.Module, dict[Any, Any]] = WeakKeyDictionary()
_inherited: list[Any] = []


def _leave_sessions() -> None:
    """A forked process lacks their threads, and would wait for those if it freed them."""
    _inherited.extend(_sessions.values())
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_sessions)


class _Plan(NamedTuple):
    """All that decides the graph, whose weights come apart."""

    depths: tuple[int, ...]
    width: int
    hidden: int
    heads: int
    eps: float
    int8: bool


def run_blocks(blocks: Any, tokens: Tensor, depths: Sequence[int], int8: bool) -> list[Tensor]:
    """The tokens after each of these blocks, which are counted from 0 and ascend."""
    own, key = _sessions.setdefault(blocks, {}), (tuple(depths), int8, torch.get_num_threads())
    if key not in own:
        own[key] = _session(blocks, *key)
    # One image at a time stays in the cache, and int8's ranges must not depend on the batch.
    outputs = [own[key].run(None, {"tokens": x[None]}) for x in tokens.contiguous().numpy()]
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*outputs, strict=True)]


def _session(blocks: Any, depths: tuple[int, ...], int8: bool, threads: int) -> Any:
    import onnxruntime as ort

    ort.disable_telemetry_events()  # the caller may have imported it before we set the variable
    weights = {}
    for k in range(1 + depths[-1]):
        for name in _LAYERS:
            layer = getattr(blocks[k], name)
            matrix = layer.weight.T
            if int8:
                steps = matrix.abs().amax(0).clamp_min(1e-30) / _LARGEST_WEIGHT
                matrix, weights[f"{name}{k}_steps"] = (matrix / steps).round().char(), steps
            weights |= {f"{name}{k}_matrix": matrix, f"{name}{k}_bias": layer.bias}
    arrays = [own.cpu().contiguous().numpy() for own in weights.values()]
    values = list(map(ort.OrtValue.ortvalue_from_numpy, arrays))

    options = ort.SessionOptions()
    options.add_external_initializers(list(weights), values)  # the session copies them
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch's turn is next
    first = blocks[0]
    hidden, width = first.widen.weight.shape
    graph = _kept_graph(_Plan(depths, width, hidden, first.heads, first.norm.eps, int8))
    return ort.InferenceSession(graph, options, ["CPUExecutionProvider"])


def _kept_graph(plan: _Plan) -> bytes:
    """A few kilobytes, kept because importing `onnx` takes longer than scoring a photo."""
    key = hashlib.sha256(Path(__file__).read_bytes() + repr(plan).encode()).hexdigest()
    path = cache_folder() / f"blocks-{key[:16]}.bin"
    with suppress(OSError):
        kept = path.read_bytes()
        if hashlib.sha256(kept[32:]).digest() == kept[:32]:
            return kept[32:]
    graph = _graph(plan)
    with suppress(NadsError):  # a home that cannot be written to
        write_bytes(path, hashlib.sha256(graph).digest() + graph)
    return graph


def _graph(plan: _Plan) -> bytes:
    """What `dinov2._Block` computes, in ONNX's text form."""
    import onnx.parser

    width, hidden = plan.width, plan.hidden
    sizes = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]
    shapes, weights = dict(zip(_LAYERS, sizes, strict=True)), []

    def affine(layer: str, k: int, x: str) -> str:
        name, (inputs, outputs) = f"{layer}{k}", shapes[layer]
        weights.append(f"{'int8' if plan.int8 else 'float'}[{inputs}, {outputs}] {name}_matrix")
        weights.append(f"float[{outputs}] {name}_bias")
        if not plan.int8:
            return f"{name}_ = MatMul({x}, {name}_matrix) {name} = Add({name}_, {name}_bias)"
        weights.append(f"float[{outputs}] {name}_steps")
        operands = f"{x}, {name}_matrix, {name}_steps, , {name}_bias"
        return f"{name} = com.microsoft.DynamicQuantizeMatMul({operands})"

    norm, lines, x = f"LayerNormalization <epsilon = {plan.eps:e}>", [], "tokens"
    for k in range(1 + plan.depths[-1]):
        lines += [
            f"normed{k} = {norm}({x}, ones)",
            affine("ask", k, f"normed{k}"),
            f"q{k}, k{k}, v{k} = Split <axis = 2, num_outputs = 3>(ask{k})",
            f"found{k} = com.microsoft.MultiHeadAttention <num_heads = {plan.heads}>"
            f"(q{k}, k{k}, v{k})",
            affine("answer", k, f"found{k}"),
            f"middle{k} = Add({x}, answer{k}) renormed{k} = {norm}(middle{k}, ones)",
            affine("widen", k, f"renormed{k}"),
            f"active{k} = com.microsoft.Gelu(widen{k})",
            affine("narrow", k, f"active{k}"),
            f"block{k} = Add(middle{k}, narrow{k})",
        ]
        x = f"block{k}"
    kind = f"float[1, count, {width}]"
    constants = [f"float[{width}] ones = {{{', '.join(['1'] * width)}}}"]
    constants += [f'{weight} = ["location": "memory"]' for weight in weights]
    text = f"""
        <ir_version: 8, opset_import: ["": 18, "com.microsoft": 1]>
        blocks ({kind} tokens) => ({", ".join(f"{kind} block{k}" for k in plan.depths)})
        <{", ".join(constants)}> {{ {" ".join(lines)} }}
    """
    return onnx.parser.parse_model(text).SerializeToString()
