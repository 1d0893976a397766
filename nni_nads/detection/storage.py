"""A detector on disk: `detector.json` beside `weights.safetensors`. No pickle, no code."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from pydantic import ValidationError
from torch import Tensor

from ..errors import NadsError
from ..files import read_versioned, write_bytes, write_json
from .spec import FORMAT, DetectorSpec

SPEC_FILE, WEIGHTS_FILE = "detector.json", "weights.safetensors"


def serialised(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors.items()})


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise NadsError(f"{path} is missing or damaged: {error}.") from error


def locate(path: Path | str) -> Path:
    """The detector's folder, given that or the run's."""
    for folder in (Path(path) / "detector", Path(path)):
        if (folder / SPEC_FILE).is_file():
            return folder
    if (Path(path) / "run.json").is_file():
        raise NadsError(f"The run in {path} has not finished. Repeat its command to resume it.")
    raise NadsError(f"There is no detector in {path}.")


def save(folder: Path, spec: DetectorSpec, tensors: Mapping[str, Tensor]) -> None:
    """The JSON comes last, so that it marks a whole detector."""
    content = serialised(tensors)
    if (folder / SPEC_FILE).exists():
        # Two files cannot be replaced as one, so only the JSON may change: a new calibration.
        stored_spec, stored = load(folder)
        if serialised(stored) != content:
            raise NadsError(f"{folder} holds another detector. Remove it or save elsewhere.")
        digest = stored_spec.weights_sha256
    else:
        write_bytes(folder / WEIGHTS_FILE, content)
        digest = hashlib.sha256(content).hexdigest()
    write_json(folder / SPEC_FILE, spec.model_dump() | {"weights_sha256": digest})


def load(folder: Path) -> tuple[DetectorSpec, dict[str, Tensor]]:
    spec, path = _read_spec(folder), folder / WEIGHTS_FILE
    tensors = read_tensors(path)
    if hashlib.sha256(path.read_bytes()).hexdigest() != spec.weights_sha256:
        raise NadsError(f"{path} is damaged: its hash is not the one in {SPEC_FILE}.")
    return spec, tensors


def _read_spec(folder: Path) -> DetectorSpec:
    path = folder / SPEC_FILE
    try:
        return DetectorSpec.model_validate(read_versioned(path, FORMAT))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise NadsError(f"{path} is damaged at {where}: {problem['msg']}.") from None
