"""What a command may write to: never to what it reads."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import NadsError
from ..files import is_stream

if TYPE_CHECKING:
    from ..data.source import Source

_OF_A_RUN = ("detector.json", "weights.safetensors", "run.json", "plan.json", "metrics.json")


def check_file(out: Path | None, run: Path, sources: Iterable["Source"] = ()) -> None:
    """Before the work. Links count as what they point to."""
    if out is None or not out.exists() or (is_stream(out) and not out.is_dir()):
        return
    if out.is_dir():
        raise NadsError(f"--out names a file, and {out} is a folder.")
    run = run.parent if (run.parent / "run.json").exists() else run
    stages = (run, *run.glob("[!.]*/"))
    stored = [folder / name for folder in stages for name in _OF_A_RUN]
    stored += [path for kind in ("search", "member-*", "cache") for path in run.glob(f"{kind}/*")]
    stored += [path for folder in stages for path in folder.glob("backbone/*")]
    if any(_is_same(out, path) for path in stored):
        raise NadsError(f"{out} belongs to the detector. Choose another --out.")
    for source in sources:
        if any(
            _is_same(out, own) for own in (source.origin, *map(source.path, range(len(source))))
        ):
            raise NadsError(f"{out} is part of the input. Choose another --out.")


def check_folder(folder: Path | None, data: str) -> None:
    if folder is None:
        return
    if Path(data).is_dir() and folder.resolve().is_relative_to(Path(data).resolve()):
        raise NadsError(
            f"{folder} lies within {data}, where what is written could replace a file, and would "
            "be scored next time. Choose a folder outside it."
        )
    if "ground_truth" in folder.resolve().parts and folder.exists():
        raise NadsError(f"{folder} holds true masks, which would be replaced. Choose another.")


def check_new_folder(out: Path | None) -> None:
    if out is not None and (out.is_file() or any(out.glob("[!.]*"))):
        raise NadsError(f"{out} is not empty. Name a new folder.")


def _is_same(out: Path, path: Path | None) -> bool:
    return path is not None and path.exists() and out.samefile(path)
