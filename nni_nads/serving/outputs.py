"""Checks that a command overwrites neither its input, nor the detector, nor a user's file."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.files import is_stream
from ..common.signatures import check_replaceable
from ..data.names import parse
from ..errors import NadsError

if TYPE_CHECKING:
    from ..data.source import Source

_DETECTOR_FILES = ("detector.json", "weights.safetensors", "gallery.safetensors", "backbone")
_RUN_FILES = (*_DETECTOR_FILES, "run.json", "plan.json", "metrics.json")


def check_file(out: Path | None, run: Path, sources: Iterable["Source"] = ()) -> None:
    """Refuse an output file that is, or links to, the detector, the input or a user's file."""
    if out is None or not out.exists() or (is_stream(out) and not out.is_dir()):
        return
    if out.is_dir():
        raise NadsError(f"--out names a file, and {out} is a folder.")
    run = run.parent if (run.parent / "run.json").exists() else run
    stages = (run, *run.glob("[!.]*/"))
    stored = [folder / name for folder in stages for name in _RUN_FILES]
    kinds = ("search", "shared", "member-*", "cache")
    stored += [path for kind in kinds for path in run.glob(f"{kind}/*")]
    stored += [path for folder in stages for path in folder.glob("backbone/*")]
    if any(_is_same(out, path) for path in stored):
        raise NadsError(f"{out} belongs to the detector. Choose another --out.")
    for source in sources:
        inputs = (source.origin, *map(source.path, range(len(source))))
        if any(_is_same(out, path) for path in inputs):
            raise NadsError(f"{out} is part of the input. Choose another --out.")
    check_replaceable(out)


def check_folder(folder: Path | None, data: str) -> None:
    """Refuse a folder for masks or overlays that lies within the input or a `ground_truth`."""
    if folder is None:
        return
    place = parse(data, Path.cwd()).place
    if isinstance(place, Path) and folder.resolve().is_relative_to(place.resolve()):
        raise NadsError(
            f"{folder} lies within {place}, where what is written would be scored next time. "
            "Choose a folder outside it."
        )
    if "ground_truth" in folder.resolve().parts and folder.exists():
        raise NadsError(
            f"{folder} holds ground-truth masks, which the new ones would be mistaken for. "
            "Choose another folder."
        )


def check_new_folder(out: Path) -> None:
    """Refuse a folder for a new detector that holds more than an interrupted save would leave."""
    if out.is_file() or any(path.name not in _DETECTOR_FILES for path in out.glob("[!.]*")):
        raise NadsError(f"{out} is not empty. Name a new folder.")


def _is_same(out: Path, path: Path | None) -> bool:
    return path is not None and path.exists() and out.samefile(path)
