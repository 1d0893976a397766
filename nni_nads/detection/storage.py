"""A detector on disk: `detector.json` beside `weights.safetensors`. No pickle, no code."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from ..errors import NadsError, NotInstalledError
from ..files import read_versioned, write_bytes, write_json
from ..views.hub import copy_model, model_folder
from . import migrations
from .spec import FORMAT, DetectorSpec

SPEC_FILE, WEIGHTS_FILE = "detector.json", "weights.safetensors"
PACKED = "backbone"  # the folder of its copy, in a detector that carries one
_SEAL, _SEALED = "sha256", ("input", "ensembles", "inspection", "whole", "default", "calibration")


def serialised(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors.items()})


def read_tensors(path: Path, sha256: str | None = None) -> dict[str, Tensor]:
    try:
        content = path.read_bytes()
        tensors = safetensors.torch.load(content)
    except (OSError, safetensors.SafetensorError) as error:
        raise NadsError(f"{path} is missing or damaged: {error}.") from error
    if sha256 is not None and hashlib.sha256(content).hexdigest() != sha256:
        raise NadsError(f"{path} is damaged: its hash is not the one in {SPEC_FILE}.")
    return tensors


@contextmanager
def named_if_damaged(path: Path) -> Iterator[None]:
    """Around the migration and the validation of a JSON file."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), NotInstalledError):
            raise NotInstalledError(f"{path} needs a package that is missing. {cause}") from None
        where = ".".join(map(str, problem["loc"])) or "the top"
        raise NadsError(f"{path} is damaged at {where}: {problem['msg']}.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise NadsError(f"{path} is damaged at {error}.") from error


def locate(path: Path | str) -> Path:
    """The detector's folder, given that or the run's."""
    for folder in (Path(path) / "detector", Path(path)):
        if (folder / SPEC_FILE).is_file():
            return folder
    if (Path(path) / "run.json").is_file():
        raise NadsError(f"The run in {path} has not finished. Repeat its command to resume it.")
    raise NadsError(f"There is no detector in {path}.")


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def save(
    folder: Path, spec: DetectorSpec, tensors: Mapping[str, Tensor], with_backbone: bool = False
) -> None:
    """The JSON comes last, so that it marks a whole detector. A packed backbone stays packed."""
    content = serialised(tensors)
    if (folder / "run.json").is_file() or (folder / "detector" / SPEC_FILE).is_file():
        folder = locate(folder)  # where `load` will look
    if (folder / SPEC_FILE).exists():
        # Two files cannot be replaced as one, so only the JSON may change: a new calibration.
        _, stored, weights = _read(folder)
        if serialised(stored) != content:
            raise NadsError(f"{folder} holds another detector. Remove it or save elsewhere.")
    else:
        write_bytes(folder / WEIGHTS_FILE, content)
        weights = _Weights(weights_sha256=hashlib.sha256(content).hexdigest())
    if (backbone := spec.input.backbone) and (with_backbone or backbone.packed):
        copy_model(
            backbone.packed or model_folder(backbone.name, backbone.revision), folder / PACKED
        )
    record = spec.model_dump()
    write_json(folder / SPEC_FILE, record | weights.model_dump() | {_SEAL: _seal(record)})


def load(folder: Path) -> tuple[DetectorSpec, dict[str, Tensor]]:
    """In today's format, whichever it was saved in."""
    spec, tensors, _ = _read(folder)
    if spec.input.backbone and (folder / PACKED / "config.json").exists():
        spec.input.backbone.packed = (folder / PACKED).absolute()
    return spec, tensors


def _seal(record: dict[str, Any]) -> str:
    """A hash of all that the weights were fitted with, however the JSON is laid out."""
    sealed = {key: record.get(key) for key in _SEALED}
    sealed = json.loads(json.dumps(sealed), parse_int=float)
    (sealed["input"]["backbone"] or {}).pop("name", None)
    return hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()


class _Weights(BaseModel):
    weights_sha256: str
    weights_format: int = FORMAT  # older than the JSON's, where an old detector was calibrated


def _read(folder: Path) -> tuple[DetectorSpec, dict[str, Tensor], _Weights]:
    path = folder / SPEC_FILE
    with named_if_damaged(path):
        record = migrations.detector(read_versioned(path, FORMAT))
        spec, weights = DetectorSpec.model_validate(record), _Weights.model_validate(record)
        if record.get(_SEAL, seal := _seal(record)) != seal:
            raise NadsError(
                f"{path} is damaged: it has been edited, and would give wrong verdicts. Only "
                "false_alarm_rate and the backbone's name may change."
            )
    tensors = read_tensors(folder / WEIGHTS_FILE, weights.weights_sha256)
    with named_if_damaged(path):
        return spec, migrations.tensors(tensors, weights.weights_format, spec), weights
