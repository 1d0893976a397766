"""DINOv2's blocks on ONNX Runtime: the fast path on a CPU, in float32 or int8.

`dinov2.Block` is the specification. The graph is written out here because exporting that module
takes seconds and needs onnxscript, which is optional.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import NadsError
from ..files import cache_folder, write_bytes
from .int8 import Int8Linear

__all__ = ["run_blocks"]

# ONNX Runtime reports to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_sessions: WeakKeyDictionary[nn.Module, dict[Any, Any]] = WeakKeyDictionary()
_inherited_sessions: list[Any] = []


def _abandon_sessions() -> None:
    """A forked process lacks their threads, and would wait for those if it freed them."""
    _inherited_sessions.extend(_sessions.values())
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


def run_blocks(blocks: Any, tokens: Tensor, indices: Sequence[int]) -> list[Tensor]:
    """The outputs `(n, tokens, C)` of the blocks with these indices, which ascend."""
    if not len(tokens):
        return [tokens] * len(indices)
    sessions = _sessions.setdefault(blocks, {})
    key = tuple(indices), torch.get_num_threads()
    if key not in sessions:
        sessions[key] = _session(blocks, *key)
    # One image at a time stays in the cache, and int8's ranges must not depend on the batch.
    outputs = [sessions[key].run(None, {"x0": x[None]}) for x in tokens.contiguous().numpy()]
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*outputs, strict=True)]


def _session(blocks: Any, indices: Sequence[int], threads: int) -> Any:
    import onnxruntime as ort

    ort.disable_telemetry_events()  # the caller may have imported it before we set the variable
    text, weights = _graph(blocks, indices)
    arrays = [tensor.cpu().contiguous().numpy() for tensor in weights.values()]
    values = list(map(ort.OrtValue.ortvalue_from_numpy, arrays))

    options = ort.SessionOptions()
    options.add_external_initializers(list(weights), values)  # the session copies them
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch's turn is next

    # Importing `onnx` takes longer than scoring a photo, so the parsed graph is cached.
    path = cache_folder() / f"blocks-{hashlib.sha256(text.encode()).hexdigest()[:16]}.onnx"
    with suppress(Exception):  # missing or damaged; ONNX Runtime's errors share no other base
        return ort.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])

    import onnx.parser

    graph = onnx.parser.parse_model(text).SerializeToString()
    with suppress(NadsError):  # a home that cannot be written to
        write_bytes(path, graph)
    return ort.InferenceSession(graph, options, ["CPUExecutionProvider"])


def _graph(blocks: Any, indices: Sequence[int]) -> tuple[str, dict[str, Tensor]]:
    """The blocks in ONNX's text syntax, and their weights. Block `k` maps `x{k}` to `x{k + 1}`."""
    dim = blocks[0].norm.normalized_shape[0]
    weights = {"ones": torch.ones(dim)}

    def linear(layer: nn.Linear | Int8Linear, x: str, y: str) -> str:
        weight, bias, scale = f"{y}_weight", f"{y}_bias", f"{y}_scale"
        if isinstance(layer, nn.Linear):
            weights[weight], weights[bias] = layer.weight.T, layer.bias
            return f"{y}_product = MatMul({x}, {weight}) {y} = Add({y}_product, {bias})"
        weights[weight], weights[scale], weights[bias] = layer.weight, layer.scale, layer.bias
        return f"{y} = com.microsoft.DynamicQuantizeMatMul({x}, {weight}, {scale}, , {bias})"

    nodes = []
    for k in range(1 + indices[-1]):
        block = blocks[k]
        norm = f"LayerNormalization <epsilon = {block.norm.eps:e}>"
        attention = f"com.microsoft.MultiHeadAttention <num_heads = {block.num_heads}>"
        nodes += [
            f"norm1_{k} = {norm}(x{k}, ones)",
            linear(block.qkv, f"norm1_{k}", f"qkv_{k}"),
            f"q_{k}, k_{k}, v_{k} = Split <axis = 2, num_outputs = 3>(qkv_{k})",
            f"attention_{k} = {attention}(q_{k}, k_{k}, v_{k})",
            linear(block.proj, f"attention_{k}", f"proj_{k}"),
            f"residual_{k} = Add(x{k}, proj_{k})",
            f"norm2_{k} = {norm}(residual_{k}, ones)",
            linear(block.fc1, f"norm2_{k}", f"fc1_{k}"),
            f"gelu_{k} = com.microsoft.Gelu(fc1_{k})",
            linear(block.fc2, f"gelu_{k}", f"fc2_{k}"),
            f"x{k + 1} = Add(residual_{k}, fc2_{k})",
        ]
    tokens = f"float[1, tokens, {dim}]"
    outputs = [f"{tokens} x{k + 1}" for k in indices]
    types = {torch.float32: "float", torch.int8: "int8"}
    initializers = [
        f'{types[weight.dtype]}{list(weight.shape)} {name} = ["location": "memory"]'
        for name, weight in weights.items()
    ]
    text = f"""
        <ir_version: 8, opset_import: ["": 18, "com.microsoft": 1]>
        blocks ({tokens} x0) => ({", ".join(outputs)})
        <{", ".join(initializers)}> {{ {" ".join(nodes)} }}
    """
    return text, weights
