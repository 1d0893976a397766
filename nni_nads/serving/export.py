"""A detector as one file that needs nothing of this package: ONNX, or a `torch.export` program."""

import importlib.util
import io
from pathlib import Path

import torch

from ..detection.fitted import FittedDetector
from ..errors import NadsError
from ..files import is_stream, write_bytes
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
    if suffix == ".pt2":
        content, told = _program(Served(detector, score, heat))
    else:
        content, told = _onnx(detector, score)
    write_bytes(path, content)
    return f"{path} maps {told}."


def _program(served: Served) -> tuple[bytes, str]:
    free = (0, 2, 3) if served.scorer.inspector else (0,)  # an inspection resizes by itself
    any_batch = [dict.fromkeys(free, torch.export.Dim.DYNAMIC)]
    program = torch.export.export(
        served, (served.example(),), dynamic_shapes=any_batch, strict=False
    )
    torch.export.save(program, content := io.BytesIO())
    shape = ", ".join(map(str, served.reader.shape))
    results = "scores, p-values and heat" if served.with_heat else "scores and p-values"
    return content.getvalue(), f"a batch of shape (n, {shape}) to {results}"


def _onnx(detector: FittedDetector, score: str) -> tuple[bytes, str]:
    if importlib.util.find_spec("onnxscript") is None:
        raise NadsError('Writing ONNX needs the extra `onnx`: pip install "nni-nads[onnx]".')
    import onnx

    from .graph.detector import graph_of

    served = Served(detector, score)
    model = graph_of(served)
    facts = {"score": score, "false_alarm_rate": str(detector.spec.false_alarm_rate)}
    onnx.helper.set_model_props(model, facts)
    (given,) = model.graph.input
    axes = ", ".join(a.dim_param or str(a.dim_value) for a in given.type.tensor_type.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
    results = ", ".join(output.name for output in model.graph.output)
    return model.SerializeToString(), f"`{given.name}`, {dtype} of shape ({axes}), to {results}"
