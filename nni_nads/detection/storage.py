"""A detector on disk: `detector.json` beside `weights.safetensors`. No pickle, no code.

Neither holds a picture, name or path of the user's data. Those are in the gallery's file.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from torch import Tensor

from ..backbones.hub import copy_model
from ..errors import NadsError, NotInstalledError
from ..files import locked, read_versioned, write_bytes, write_json
from ..migrations import detectors
from ..tensors import read_tensors, serialised
from .gallery import Gallery
from .spec import FORMAT, DetectorSpec

SPEC_FILE, WEIGHTS_FILE, GALLERY_FILE = (
    "detector.json",
    "weights.safetensors",
    "gallery.safetensors",
)
PACKED = "backbone"  # the folder of its copy, in a detector that carries one
_SEAL, _SEALED = "sha256", ("input", "ensembles", "inspection", "default", "calibration")
_PRIVATE_SETTINGS = ("data", "defects", "region", "exclude", "trust", "inliers", "outliers")


class Stored(NamedTuple):
    spec: DetectorSpec
    tensors: Mapping[str, Tensor]
    gallery: Gallery | None


class _Weights(BaseModel):
    weights_sha256: str
    weights_format: int = FORMAT  # older than the JSON's, where an old detector was calibrated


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


def save(
    folder: Path, new: Stored, gallery_file: Path | None, with_backbone: bool = False
) -> Path | None:
    """The JSON comes last, so that it marks a whole detector. A packed backbone stays packed.

    Gives the copy that is kept of the JSON, if that had another calibration.
    """
    spec, content, kept = new.spec, serialised(new.tensors), None
    if (folder / SPEC_FILE).exists():
        # Two files cannot be replaced as one, so only the JSON may change: a new calibration.
        old, weights = _read(folder)
        if serialised(old.tensors) != content:
            raise NadsError(f"{folder} holds another detector. Remove it or save elsewhere.")
        _write_gallery(folder / GALLERY_FILE, old, weights)  # if the old JSON is about to lose it
        if (old.spec.calibration, old.spec.false_alarm_rate) != (
            spec.calibration,
            spec.false_alarm_rate,
        ):
            names = (folder / f"detector-before-{number}.json" for number in itertools.count(1))
            kept = next(name for name in names if not name.exists())
            write_bytes(kept, (folder / SPEC_FILE).read_bytes())
    else:
        if (path := folder / WEIGHTS_FILE).exists() and path.read_bytes() != content:
            raise NadsError(f"{path} is not this detector's. Move it away, or save elsewhere.")
        write_bytes(path, content)
        weights = _Weights(weights_sha256=hashlib.sha256(content).hexdigest())
    if gallery_file:
        _write_gallery(gallery_file, new, weights)
    if (backbone := spec.input.backbone) and (with_backbone or backbone.packed):
        copy_model(backbone.folder(), folder / PACKED, backbone.name)
    record = spec.model_dump()
    record["settings"] = {k: v for k, v in spec.settings.items() if k not in _PRIVATE_SETTINGS}
    write_json(folder / SPEC_FILE, record | weights.model_dump() | {_SEAL: _seal(record)})
    return kept


def load(folder: Path) -> Stored:
    """In today's format, whichever it was saved in. With its gallery, if that is at hand."""
    stored, weights = _read(folder)
    spec = stored.spec
    if spec.input.backbone and (folder / PACKED / "config.json").exists():
        spec.input.backbone.packed = (folder / PACKED).absolute()
    homes = [folder, folder.resolve().parent] if folder.resolve().name == "detector" else [folder]
    for path in filter(Path.exists, (home / GALLERY_FILE for home in homes)):
        gallery, facts = Gallery.read(path)
        if facts["weights_sha256"] == weights.weights_sha256:
            spec.settings = facts["settings"] | spec.settings
            return stored._replace(gallery=gallery)
    return stored


def _write_gallery(path: Path, stored: Stored, weights: _Weights) -> None:
    if stored.gallery:
        private = {k: v for k, v in stored.spec.settings.items() if k in _PRIVATE_SETTINGS}
        stored.gallery.write(path, {"settings": private, "weights_sha256": weights.weights_sha256})


def _seal(record: dict[str, Any]) -> str:
    """A hash of all that the weights were fitted with, however the JSON is laid out."""
    sealed = {key: record.get(key) for key in (*_SEALED, *detectors.also_sealed(record))}
    sealed = json.loads(json.dumps(sealed), parse_int=float)
    (sealed["input"]["backbone"] or {}).pop("name", None)
    return hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()


def _read(folder: Path) -> tuple[Stored, _Weights]:
    path = folder / SPEC_FILE
    with named_if_damaged(path):
        record = read_versioned(path, FORMAT)
        weights = _Weights.model_validate({"weights_format": record["format"]} | record)
        tensors = read_tensors(folder / WEIGHTS_FILE, weights.weights_sha256)
        current, tensors, gallery = detectors.upgraded(record, tensors, weights.weights_format)
        spec = DetectorSpec.model_validate(current)
        if _SEAL in record and record[_SEAL] != _seal(record):
            raise NadsError(
                f"{path} is damaged: it has been edited, and would give wrong verdicts. Only "
                "false_alarm_rate and the backbone's name may change."
            )
    return Stored(spec, tensors, Gallery(**gallery) if gallery else None), weights
