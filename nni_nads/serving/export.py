"""A detector as one file that needs nothing of this package: ONNX, or a `torch.export` program."""

import importlib.util
import io
import json
from pathlib import Path

import torch

from ..backbones.hub import notice
from ..detection.fitted import FittedDetector
from ..errors import NadsError
from ..files import is_stream, write_bytes
from ..signatures import EXPORT_FACTS, check_replaceable
from .served import Served


def export(detector: FittedDetector, path: Path, score: str = "default", heat: bool = False) -> str:
    """In the format that the extension names. Gives what the file takes and gives, in words."""
    suffix = ".pt2" if is_stream(path) and not path.suffix else path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise NadsError(f"An export is FILE.onnx, or FILE.pt2 for torch, and not {path.name}.")
    if torch.__version__ < "2.7":  # compared as versions; 2.6 cannot save a batch of any size
        raise NadsError(f"Exporting needs a newer torch than {torch.__version__}. Upgrade it.")
    if heat and not detector.has_heat:
        raise NadsError("This detector has no heat to export.")
    check_replaceable(path)
    facts = _facts(detector, score)
    if suffix == ".pt2":
        content, told = _program(Served(detector, score, heat), facts)
    else:
        content, told = _onnx(detector, score, facts)
    write_bytes(path, content)
    return " ".join([f"{path} maps {told}.", facts.get("estimate", "")]).strip()


def _facts(detector: FittedDetector, score: str) -> dict[str, str]:
    """What the file says of itself. The rate comes last, where `check_replaceable` looks for it."""
    spec, facts = detector.spec, {"score": score}
    if backbone := spec.input.backbone:
        facts["backbone"] = notice(backbone.name, backbone.folder())
    if spec.estimate:
        facts["estimate"] = spec.estimate.note
    return facts | {"false_alarm_rate": str(spec.false_alarm_rate)}


def _program(served: Served, facts: dict[str, str]) -> tuple[bytes, str]:
    free = (0, 2, 3) if served.scorer.inspector else (0,)  # an inspection resizes by itself
    any_batch = [dict.fromkeys(free, torch.export.Dim.DYNAMIC)]
    program = torch.export.export(
        served, (served.example(),), dynamic_shapes=any_batch, strict=False
    )
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # with this machine's paths
    extra = {EXPORT_FACTS: json.dumps(facts)}
    torch.export.save(program, content := io.BytesIO(), extra_files=extra)
    shape = ", ".join(map(str, served.reader.shape))
    results = "scores, p-values and heat" if served.with_heat else "scores and p-values"
    return content.getvalue(), f"a batch of shape (n, {shape}) to {results}"


def _onnx(detector: FittedDetector, score: str, facts: dict[str, str]) -> tuple[bytes, str]:
    if importlib.util.find_spec("onnxscript") is None:
        raise NadsError('Writing ONNX needs the extra `onnx`: pip install "nni-nads[onnx]".')
    import onnx

    from .graph.detector import graph_of

    served = Served(detector, score)
    model = graph_of(served)
    onnx.helper.set_model_props(model, facts)
    (given,) = model.graph.input
    axes = ", ".join(a.dim_param or str(a.dim_value) for a in given.type.tensor_type.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
    results = ", ".join(output.name for output in model.graph.output)
    return model.SerializeToString(), f"`{given.name}`, {dtype} of shape ({axes}), to {results}"
