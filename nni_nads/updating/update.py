"""`nads update`: a new detector from an old one, and from items marked as good or as defective."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from ..common import hardware
from ..common.files import locked
from ..common.progress import Watcher, unwatched
from ..data.source import Source
from ..detection.fitted import FittedDetector
from ..detection.spec import DetectorSpec, Update, now
from ..detection.storage import SPEC_FILE
from ..errors import NadsError
from ..inspection.cache import MAX_KEPT_BYTES
from ..run import presets
from ..run.survey import are_trusted
from .correct import corrected
from .kept import KeptPhotos, copy_run, has_kept_photos
from .marks import Marks, Tally, flagged
from .refit import refitted

log = logging.getLogger(__name__)

MAX_NORMAL = 2000
_UNFINISHED = ".updating"


@hardware.full_float32()
def update(
    folder: Path,
    out: Path,
    normal: Source | None,
    defects: Source | None,
    trust: Sequence[str] = (),
    watch: Watcher = unwatched,
) -> str:
    """Write the successor of the run or detector in `folder` to `out`, and say how they compare."""
    _check_request(out, normal, defects)
    old = FittedDetector.load(folder)
    if any(term.score == "local" and term.ensemble != "pixels" for term in old.spec.default):
        raise NadsError(
            "This detector models feature maps by likelihood, and cannot be updated. Add the new "
            "photos to its data, and fit again."
        )
    all_good, bad = _marks(old.spec, normal, defects, trust)
    good = all_good.without(np.isin(all_good.keys, old.spec.defect_keys), "it is a known defect")
    good = good.where(~np.isin(good.keys, old.spec.seen))

    with locked(out, "run"):
        _check_out(out)  # again, since another update may have finished there meanwhile
        (out / _UNFINISHED).touch()
        shutil.rmtree(out / "cache", ignore_errors=True)  # of an update that was interrupted
        if has_kept_photos(folder):
            copy_run(folder, out)
        photos, new_bad = (
            KeptPhotos.of(out, old),
            bad.where(~np.isin(bad.keys, old.spec.defect_keys)),
        )
        if photos and photos.calibration(old.spec) is not None:
            new, good, remembered, tallies = refitted(old, photos, good, new_bad, watch)
        else:
            _tell_defects_are_not_learned(folder, good, bad, photos is not None)
            new, good = corrected(old, good, bad, watch) if good else (old, good)
            remembered, tallies = bad.where(np.zeros(len(bad), bool)), []
            if photos:  # for a later update that can fit again
                first = 1 + max(entry.group for entry in photos.catalogue.normal)
                photos.catalogue.marked += photos.add(
                    "marked", good.source, first + good.groups, good.is_trusted
                )
                photos.cache.keep(photos.catalogue)
        changes = {
            "seen": old.spec.seen + good.keys.tolist(),
            "defect_keys": old.spec.defect_keys + new_bad.keys.tolist(),
            "updates": [
                *old.spec.updates,
                Update(date=now(), normal=len(good), defects=len(remembered)),
            ],
        }
        new = replace(new, spec=new.spec.model_copy(update=changes), seen_on_disk={})
        told = _comparison(old, new, all_good, bad, tallies, out, watch)
        new.save_in_run(out)
        (out / _UNFINISHED).unlink()
    learned = (
        f"The detector in {out} has learned {len(good)} good items and {len(remembered)} defects."
    )
    return "\n".join([learned, *told])


def _marks(
    spec: DetectorSpec, normal: Source | None, defects: Source | None, trust: Sequence[str]
) -> tuple[Marks, Marks]:
    """Read the good and the defective items. Either may be none."""
    given = [Marks.of(spec.input, source, trust) for source in filter(None, (normal, defects))]
    are_trusted([name for marks in given for name in marks.source.names], trust)
    nothing = given[0].where(np.zeros(len(given[0]), bool))
    good, bad = given[0] if normal else nothing, given[-1] if defects else nothing
    for name in compress(
        bad.source.names, np.isin(bad.keys, [*good.keys, *spec.seen, *spec.calibration_keys])
    ):
        raise NadsError(
            f"The defect {name} is also among the good photos. Remove it from one of them."
        )
    return good, bad


def _comparison(
    old: FittedDetector,
    new: FittedDetector,
    good: Marks,
    bad: Marks,
    others: list[Tally],
    out: Path,
    watch: Watcher,
) -> list[str]:
    """Return a table of what the two detectors flag, and what it would take to flag the rest."""
    tallies, lines = [Tally.of_calibration(old, new)], []
    for what, marks in {"marked good": good, "marked defective": bad}.items():
        before, after = (detector.score(marks.source, watch, what) for detector in (old, new))
        tallies.append(Tally(what, flagged(old, before), flagged(new, after)))
    for row in np.flatnonzero(~tallies[-1].new).tolist():
        rate = math.ceil(1000 * new.p_values(after.scores["default"])[row]) / 1000
        lines.append(
            f"{bad.source.names[row]} still passes. To flag it would take a false-alarm rate of "
            f"{rate:.1%}."
        )
    table = [f"{'flagged, of those that are':<30}{'before':>14}{'now':>14}"]
    for what, *flags in (tally for tally in tallies + others if len(tally.new)):
        table.append(f"  {what:<28}" + "".join(f"{f'{x.sum()} of {len(x)}':>14}" for x in flags))
    if old.spec.recall:
        lines.append(
            f"The recall that was set holds no longer. Set it again: nads calibrate {out} --recall"
        )
    return table + lines


def _tell_defects_are_not_learned(folder: Path, good: Marks, bad: Marks, has_photos: bool) -> None:
    """Refuse an update that would learn nothing but defects, where it cannot, and else warn."""
    cause = (
        f"The detector was calibrated again on photos that {folder} does not hold, and it would "
        f"lose that calibration. Run `nads calibrate {folder} DATA` on those photos, or on as many "
        f"as fit in {MAX_KEPT_BYTES // 10**6} MB, and then update."
        if has_photos
        else f"That needs the run folder of a fit on photos, with its cache, which {folder} is "
        "not. Fit again, with --defects."
    )
    if bad and not good:
        raise NadsError(f"The defects cannot be learned. {cause}")
    if bad:
        log.warning(
            f"The defects ({len(bad)}) only judge this update, and are not learned. {cause}"
        )


def _check_request(out: Path, normal: Source | None, defects: Source | None) -> None:
    if not (normal or defects):
        raise NadsError("Give a report's marks with --review, or else --normal, --defects or both.")
    if len(normal or ()) > MAX_NORMAL or len(defects or ()) > presets.MAX_DEFECTS:
        raise NadsError(
            f"An update takes at most {MAX_NORMAL:,} good items and {presets.MAX_DEFECTS} defects. "
            "With more, fit again."
        )
    _check_out(out)


def _check_out(out: Path) -> None:
    is_unfinished = (out / _UNFINISHED).exists() and not (out / "detector" / SPEC_FILE).exists()
    if out.is_file() or (any(out.glob("[!.]*")) and not is_unfinished):
        raise NadsError(
            f"{out} is not empty. An update leaves the old detector: name a new folder."
        )
