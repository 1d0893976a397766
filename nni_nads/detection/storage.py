"""A detector on disk: `detector.json` beside `weights.safetensors`. No pickle, no code.

What would show a stranger the user's data (pictures, names and paths) is in neither, but in the
gallery's file, which stays with the run.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from ..backbones.hub import copy_model
from ..errors import NadsError, NotInstalledError
from ..files import locked, read_versioned, write_bytes, write_json
from . import migrations
from .spec import FORMAT, DetectorSpec

SPEC_FILE, WEIGHTS_FILE = "detector.json", "weights.safetensors"
GALLERY_FILE, GALLERY = "gallery.safetensors", "gallery."  # and how its tensors' names start
PACKED = "backbone"  # the folder of its copy, in a detector that carries one
_SEAL, _SEALED = "sha256", ("input", "ensembles", "inspection", "whole", "default", "calibration")
_PRIVATE_FIELDS = ("references", "suspects", "suspect_scores")
_PRIVATE_SETTINGS = ("data", "defects", "region", "exclude", "inliers", "outliers")


class _Weights(BaseModel):
    weights_sha256: str
    weights_format: int = FORMAT  # older than the JSON's, where an old detector was calibrated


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


def lock(folder: Path) -> AbstractContextManager[None]:
    """Held by whoever changes the detector in `folder`. Others wait their turn."""
    return locked(folder, "detector", wait=True)


def revision(folder: Path) -> bytes:
    """Differs whenever the detector in `folder` does. Empty if there is none."""
    with suppress(OSError):
        return hashlib.sha256((folder / SPEC_FILE).read_bytes()).digest()
    return b""


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def save(
    folder: Path,
    spec: DetectorSpec,
    tensors: Mapping[str, Tensor],
    gallery_file: Path | None,
    with_backbone: bool = False,
) -> Path | None:
    """The JSON comes last, so that it marks a whole detector. A packed backbone stays packed.

    Gives the copy that is kept of the JSON, if that had another calibration.
    """
    content, kept = serialised(without_gallery(tensors)), None
    if (folder / SPEC_FILE).exists():
        # Two files cannot be replaced as one, so only the JSON may change: a new calibration.
        old, stored, weights = _read(folder)
        if serialised(without_gallery(stored)) != content:
            raise NadsError(f"{folder} holds another detector. Remove it or save elsewhere.")
        if old.references:  # an earlier format's JSON, which is about to lose them
            _write_gallery(folder / GALLERY_FILE, old, stored, weights)
        if old.calibration != spec.calibration:
            names = (folder / f"detector-before-{number}.json" for number in itertools.count(1))
            kept = next(name for name in names if not name.exists())
            write_bytes(kept, (folder / SPEC_FILE).read_bytes())
    else:
        if (path := folder / WEIGHTS_FILE).exists() and path.read_bytes() != content:
            raise NadsError(f"{path} is not this detector's. Move it away, or save elsewhere.")
        write_bytes(path, content)
        weights = _Weights(weights_sha256=hashlib.sha256(content).hexdigest())
    if gallery_file and spec.references:
        _write_gallery(gallery_file, spec, tensors, weights)
    if (backbone := spec.input.backbone) and (with_backbone or backbone.packed):
        copy_model(backbone.folder(), folder / PACKED, backbone.name)
    record = spec.model_dump(exclude=set(_PRIVATE_FIELDS))
    record["settings"] = {k: v for k, v in spec.settings.items() if k not in _PRIVATE_SETTINGS}
    write_json(folder / SPEC_FILE, record | weights.model_dump() | {_SEAL: _seal(record)})
    return kept


def load(folder: Path) -> tuple[DetectorSpec, dict[str, Tensor]]:
    """In today's format, whichever it was saved in. With its gallery, if that is at hand."""
    spec, tensors, weights = _read(folder)
    if spec.input.backbone and (folder / PACKED / "config.json").exists():
        spec.input.backbone.packed = (folder / PACKED).absolute()
    homes = [folder, folder.resolve().parent] if folder.resolve().name == "detector" else [folder]
    for path in filter(Path.exists, (home / GALLERY_FILE for home in homes)):
        private, pictures = _read_gallery(path)
        if private.pop("weights_sha256") == weights.weights_sha256:
            private["settings"] |= spec.settings
            return spec.model_copy(update=private), tensors | pictures
    return spec, tensors


def without_gallery(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: own for name, own in tensors.items() if not name.startswith(GALLERY)}


def _write_gallery(
    path: Path, spec: DetectorSpec, tensors: Mapping[str, Tensor], weights: _Weights
) -> None:
    if path.exists():
        _read_gallery(path)  # refuses a file that is not ours
    private = {name: getattr(spec, name) for name in _PRIVATE_FIELDS}
    private["settings"] = {k: v for k, v in spec.settings.items() if k in _PRIVATE_SETTINGS}
    text = json.dumps(private | {"weights_sha256": weights.weights_sha256})
    pictures = {name: own for name, own in tensors.items() if name.startswith(GALLERY)}
    record = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    write_bytes(path, serialised(pictures | {"json": record}))


def _read_gallery(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        tensors = read_tensors(path)
        return json.loads(tensors.pop("json").numpy().tobytes()), tensors
    except (KeyError, ValueError) as error:
        raise NadsError(
            f"{path} is damaged, or no detector's gallery. Move it away: scoring does without."
        ) from error


def _seal(record: dict[str, Any]) -> str:
    """A hash of all that the weights were fitted with, however the JSON is laid out."""
    sealed = {key: record.get(key) for key in _SEALED}
    sealed = json.loads(json.dumps(sealed), parse_int=float)
    (sealed["input"]["backbone"] or {}).pop("name", None)
    return hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()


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
