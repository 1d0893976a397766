"""A new detector from an old one, new good items and new known defects, with no new search."""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from .. import hardware
from ..data.repeats import key_of
from ..data.source import Source
from ..detection.fitted import FittedDetector
from ..detection.spec import Update, now
from ..detection.storage import SPEC_FILE
from ..errors import NadsError
from ..files import locked
from ..migrations import runs
from ..presets import MAX_DEFECTS
from ..progress import Watcher, unwatched
from .accepting import accept_items, accept_photos
from .plan import Plan
from .run import SEARCH, Run
from .tile_cache import MAX_KEPT_BYTES, TileCache, numbered

MAX_NORMAL = 2000
_UNFINISHED = ".updating"


@hardware.full_float32()
def update(
    folder: Path,
    out: Path,
    normal: Source | None,
    defects: Source | None,
    watch: Watcher = unwatched,
) -> FittedDetector:
    """From the run or detector in `folder`, which stays as it is, to a new one in `out`."""
    _check_request(out, normal, defects)
    detector = FittedDetector.load(folder)
    reading, old_cache = detector.spec.input.reading, TileCache.of_finished(folder)
    if defects:
        _check_can_choose_again(folder, detector, old_cache)
    if any(term.score == "local" for term in detector.spec.default):
        raise NadsError(
            "This detector models feature maps by likelihood, and cannot be updated. Add the new "
            "photos to its data, and fit again."
        )
    normal, keys = _readable(detector, normal and normal.as_read(reading))
    defects, bad_keys = _readable(detector, defects and defects.as_read(reading))
    if set(bad_keys) & {*keys, *detector.spec.seen, *detector.spec.calibration_keys}:
        raise NadsError("A known defect is also among the good photos. Remove it from one of them.")

    with locked(out, "run"):
        _check_out(out)  # again, since another update may have finished there meanwhile
        (out / _UNFINISHED).touch()
        cache = old_cache and _copied_cache(folder, out)
        if cache:
            cache.extraction = detector.extraction
        if defects and cache:
            from .reselect import reselected  # brings NNI, as only defects need

            detector = reselected(cache, detector, defects, watch)
        if normal and detector.spec.input.tiling:
            _accept_photos(detector, normal, cache, watch)
        elif normal:
            accept_items(detector, normal, watch)
        done = Update(date=now(), normal=len(keys), defects=len(bad_keys))
        changes = {"seen": detector.spec.seen + keys, "updates": [*detector.spec.updates, done]}
        detector.spec = detector.spec.model_copy(update=changes)
        if cache:
            cache.shrink(detector.spec.wanted)
        detector.save_in_run(out)
        (out / _UNFINISHED).unlink()
    return detector


def can_learn_defects(folder: Path) -> bool:
    cache = TileCache.of_finished(folder)
    return bool(cache and cache.plan.validation)


def _check_request(out: Path, normal: Source | None, defects: Source | None) -> None:
    if normal is None and defects is None:
        raise NadsError("Give a report's marks with --review, or else --normal, --defects or both.")
    if len(normal or ()) > MAX_NORMAL or len(defects or ()) > MAX_DEFECTS:
        raise NadsError(
            f"An update takes at most {MAX_NORMAL:,} good items and {MAX_DEFECTS} defects. "
            "With more, fit again."
        )
    _check_out(out)


def _check_out(out: Path) -> None:
    is_unfinished = (out / _UNFINISHED).exists() and not (out / "detector" / SPEC_FILE).exists()
    if out.is_file() or (any(out.glob("[!.]*")) and not is_unfinished):
        raise NadsError(
            f"{out} is not empty. An update leaves the old detector: name a new folder."
        )


def _check_can_choose_again(
    folder: Path, detector: FittedDetector, cache: TileCache | None
) -> None:
    if cache is None or not can_learn_defects(folder):
        raise NadsError(
            "Known defects choose among the members of a search on photos, and need its run folder "
            f"with the cache, which {folder} is not. Fit again, with --defects."
        )
    if cache.calibration_photos(detector.spec) is None:
        raise NadsError(
            f"The detector was calibrated again on photos that {folder} does not hold, and other "
            f"members would lose that calibration. Run `nads calibrate {folder} DATA` on those "
            f"photos, or on as many as fit in {MAX_KEPT_BYTES // 10**6} MB, and then update."
        )


def _readable(detector: FittedDetector, source: Source | None) -> tuple[Source | None, list[int]]:
    """One of each item, and their keys."""
    if source is None:
        return None, []
    first_of: dict[int, int] = {}
    for index, content in enumerate(detector.spec.input.digests(source)):
        if isinstance(content, NadsError):
            raise NadsError(f"Cannot read {source.names[index]}: {content}")
        first_of.setdefault(key_of(content), index)
    return source.subset(list(first_of.values())), list(first_of)


def _copied_cache(folder: Path, out: Path) -> TileCache:
    """Tiles never change, so the two runs share them where the file system allows."""

    def copy(source: str, target: str) -> None:
        if Path(source).parent.name == "tiles":
            with suppress(OSError):
                return os.link(source, target)
        shutil.copyfile(source, target)

    drafts = shutil.ignore_patterns(".*")
    try:
        for name in ("cache", SEARCH):
            shutil.rmtree(out / name, ignore_errors=True)  # of an update that was interrupted
            shutil.copytree(folder / name, out / name, ignore=drafts, copy_function=copy)
        for name in ("plan.json", "run.json"):
            shutil.copyfile(folder / name, out / name)
    except OSError as error:
        raise NadsError(f"Cannot copy the cache of {folder} to {out}: {error}") from error
    runs.upgrade(out)
    return TileCache(Run.open(out), Plan.read(out / "plan.json"))


def _accept_photos(
    detector: FittedDetector, normal: Source, cache: TileCache | None, watch: Watcher
) -> None:
    batches = partial(detector.batches, normal)
    if cache:  # so that members chosen later can learn them too
        listing, wanted = cache.listing(), detector.spec.wanted
        new = numbered("accepted", range(first := len(listing["accepted"]), first + len(normal)))
        cache.add(new, normal, wanted, watch)
        cache.write_listing(listing | {"accepted": listing["accepted"] + new})
        batches = partial(cache.batches, new, wanted)
    accept_photos(detector, batches, len(normal), watch)
