"""Recognising the folder layouts of MVTec AD and VisA, and finding the masks of their defects."""

import csv
import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ..errors import NadsError
from .decoding import READABLE
from .folder import ImageFiles, open_folder
from .masks import masks_among
from .reader import open_data
from .source import Source
from .tables import Table

log = logging.getLogger(__name__)

ALL = "all"
_GOOD = ("good", "ok", "normal")
_HELD_BACK = 10  # every tenth good photo is for testing, if VisA's split file is missing


class Marked(NamedTuple):
    """Photos, with the files of their ground-truth defect masks."""

    source: Source
    masks: Mapping[str, Sequence[Path]]  # by the item's name; a photo may have one for each defect


class KnownItems(NamedTuple):
    """A test set: items that are known to be normal, and sets of known outliers."""

    good: Source
    bad: dict[str, Marked]  # by the kind of defect, or the name of the outlier set
    are_kinds: bool = False  # whether `bad` are kinds of defect, which are also measured together

    @classmethod
    def of(cls, inliers: str, outliers: Sequence[str]) -> "KnownItems":
        return cls(open_photos(inliers).source, {name: open_photos(name) for name in outliers})

    @property
    def sources(self) -> list[Source]:
        return [self.good, *(marked.source for marked in self.bad.values())]


class Layout(NamedTuple):
    """A recognised inspection data set: its good training photos, and its test set if any."""

    name: str
    training: Source
    known: KnownItems | None

    def __str__(self) -> str:
        text = f"Recognised the {self.name} layout: {len(self.training):,} good photos to fit on"
        if self.known is None:
            return f"{text}, and no good and defective ones to evaluate on."
        bad = self.known.bad
        kinds = ", ".join(f"{len(marked.source):,} {kind}" for kind, marked in bad.items())
        masks = sum(len(marked.masks) for marked in bad.values())
        return f"{text}. To evaluate on: {len(self.known.good):,} good, {kinds}; {masks:,} masks."


def open_normal(data: Any, exclude: Sequence[str] = ()) -> Source:
    """Open the normal items of `data`, which in an MVTec or VisA folder are those for training."""
    if layout := recognised(data):
        log.info(str(layout))
        data = layout.training
    return open_photos(data, exclude).source


def open_photos(data: Any, exclude: Sequence[str] = ()) -> Marked:
    """Open `data` without its masks, and the files or columns that match a glob in `exclude`."""
    source = open_data(data)
    columns = source.columns if isinstance(source, Table) else None
    left_out: set[str] = set()
    for pattern in exclude:
        found_names = {x for x in columns or source.names if x == pattern or _matches(x, pattern)}
        if not found_names:
            log.warning(f"Nothing matches --exclude {pattern}.")
        left_out |= found_names
    if isinstance(source, Table) and columns:
        return Marked(source.without(left_out), {})
    masks: dict[str, list[Path]] = {}
    if isinstance(source, ImageFiles):
        found = masks_among(source.root, [name for name in source.names if name not in left_out])
        for mask, photo in found.items():
            masks.setdefault(photo or "", []).append(source.root / mask)
        masks.pop("", None)
        if found:
            log.warning(f"{len(found):,} files are masks and no photos, such as {min(found)}.")
        left_out |= found.keys()
    if not left_out:
        return Marked(source, masks)
    kept = [index for index, name in enumerate(source.names) if name not in left_out]
    if not kept:
        raise NadsError(f"All {len(source):,} items are excluded, or are masks.")
    log.info(f"Left out {len(source) - len(kept):,} of {len(source):,} items.")
    return Marked(source.subset(kept), masks)


def recognised(data: Any) -> Layout | None:
    """Return the layout of a folder that is arranged as MVTec AD or VisA, and otherwise None."""
    if not isinstance(data, str | Path) or not (root := Path(data).expanduser()).is_dir():
        return None
    if layout := _mvtec(root) or _visa(root):
        return layout
    inner = [sub.name for sub in _folders(root).values() if _mvtec_good(sub) or _visa_good(sub)]
    if inner:
        raise NadsError(
            f"{root} holds sets with their defects and masks ({', '.join(inner)}). "
            f"Name one, such as {root / inner[0]}."
        )
    return None


def matching(names: Sequence[str], patterns: Sequence[str]) -> np.ndarray:
    """Return a boolean mask of the names that match any of the glob patterns."""
    return np.array([any(_matches(name, pattern) for pattern in patterns) for name in names], bool)


def _matches(name: str, pattern: str) -> bool:
    """Tell whether the glob matches the whole name, or any file or folder in it, in any case."""
    path, pattern = PurePosixPath(name.lower()), pattern.lower().removeprefix("./").rstrip("/")
    return any(fnmatch(str(part), pattern) for part in (path, *path.parts, *path.parents[:-1]))


def _folders(folder: Path | None) -> dict[str, Path]:
    """Return the visible subfolders, keyed by their names in lower case."""
    entries = sorted(folder.glob("[!.]*/")) if folder else ()
    return {entry.name.lower(): entry for entry in entries if entry.name != "__MACOSX"}


def _below(folder: Path | None, *names: str) -> Path | None:
    for name in names:
        folder = _folders(folder).get(name)
    return folder


def _good_in(folder: Path | None) -> Path | None:
    return next(filter(None, (_below(folder, name) for name in _GOOD)), None)


def _mvtec_good(root: Path) -> Path | None:
    return _good_in(_below(root, "train"))


def _visa_good(root: Path) -> Path | None:
    return _below(root, "data", "images", "normal")


def _mvtec(root: Path) -> Layout | None:
    if (training := _mvtec_good(root)) is None:
        return None
    test = _below(root, "test") or _below(root, "test_public")
    good, truth = _good_in(test), _below(root, "ground_truth") or _below(test, "ground_truth")
    bad = {
        folder.name: _marked(folder, _below(truth, kind))
        for kind, folder in _folders(test).items()
        if folder not in (good, truth) and any(folder.iterdir())
    }
    known = KnownItems(open_photos(good).source, bad, are_kinds=True) if good and bad else None
    return Layout("MVTec", open_folder(training), known)


def _visa(root: Path) -> Layout | None:
    if (folder := _visa_good(root)) is None:
        return None
    good, listing = open_folder(folder), root.resolve().parent / "split_csv" / "1cls.csv"
    held = set(good.names[_HELD_BACK - 1 :: _HELD_BACK])
    if listing.is_file():
        rows = csv.DictReader(listing.read_text(encoding="utf-8-sig").splitlines())
        wanted = (root.resolve().name, "test", "normal")
        listed = [r for r in rows if (r.get("object"), r.get("split"), r.get("label")) == wanted]
        held = {PurePosixPath(row["image"]).name for row in listed} & set(good.names) or held
    training, tested = (
        good.subset([i for i, name in enumerate(good.names) if (name in held) == is_held])
        for is_held in (False, True)
    )
    known = None
    if held and (bad := _below(root, "data", "images", "anomaly")):
        marked = _marked(bad, _below(root, "data", "masks", "anomaly"))
        known = KnownItems(tested, {bad.name: marked}, are_kinds=True)
    return Layout("VisA", training, known)


def _marked(folder: Path, truth: Path | None) -> Marked:
    """Open the photos in `folder`, and pair them with their masks in the folder `truth`."""
    source, masks = open_photos(folder)
    by_stem: dict[str, list[Path]] = {}
    for path in sorted(truth.rglob("[!.]*")) if truth else ():
        if truth and path.suffix.lower() in READABLE:
            stem = path.relative_to(truth).with_suffix("")
            # A mask has its photo's name, or lies in a folder of that name.
            for key in (stem.as_posix().removesuffix("_mask"), stem.parent.as_posix()):
                by_stem.setdefault(key, []).append(path)
    filed = {name: by_stem.get(name.rpartition(".")[0], []) for name in source.names}
    return Marked(source, {**masks, **{name: paths for name, paths in filed.items() if paths}})
