"""`nads calibrate`: a stored detector's threshold, by new normal items, a rate or a recall."""

from pathlib import Path
from typing import NamedTuple

from ..data.source import Source
from ..detection import storage
from ..detection.calibration import recalibrate
from ..detection.fitted import FittedDetector
from ..detection.operating_point import expectation, set_rate, set_recall, warn_if_useless
from ..errors import NadsError
from ..progress import Watcher, unwatched
from .tile_cache import TileCache


class Request(NamedTuple):
    normal: Source | None = None
    rate: float | None = None
    add: bool = False
    recall: float | None = None
    defects: Source | None = None
    trust: tuple[str, ...] = ()

    def apply(
        self, detector: FittedDetector, watch: Watcher = unwatched
    ) -> tuple[str, Source | None]:
        """Gives what changed, in words, and the normal items that were taken."""
        if (self.recall is None) != (self.defects is None):
            raise NadsError("A recall is set by known bad items: give both --recall and --defects.")
        if self.recall is not None and self.rate is not None:
            raise NadsError("Give --false-alarm-rate or --recall, not both.")
        told, taken = [], None
        if self.normal is not None:
            text, taken = recalibrate(detector, self.normal, self.rate, self.add, self.trust, watch)
            told.append(text)
        elif self.rate is not None:
            set_rate(detector, self.rate)
        elif self.recall is None:
            raise NadsError("Give new normal items, --false-alarm-rate, or --recall and --defects.")
        if self.recall is not None and self.defects is not None:
            told.append(set_recall(detector, self.defects, self.recall, watch))
        if self.recall is not None or self.normal is None:
            gallery = detector.gallery
            warn_if_useless(
                detector,
                gallery.suspects if gallery else [],
                gallery.suspect_scores if gallery else [],
            )
            told.append(expectation(detector))
        return "\n".join(told), taken


def calibrate_in_place(path: Path, request: Request, watch: Watcher) -> str:
    """Gives what changed, in words."""
    folder = storage.locate(path)
    with storage.lock(folder):  # from before it is read, or another's items would be lost
        detector = FittedDetector.load(folder)
        before = detector.spec
        told, items = request.apply(detector, watch)
        cache = TileCache.of_finished(folder.resolve().parent)
        if items and cache and folder.resolve().name == "detector":  # and no copy within the run
            # Members that are chosen later must be calibrated on these photos too.
            earlier = cache.calibration_photos(before) if request.add else []
            if earlier is not None:
                cache.keep_calibration(detector.spec, earlier, items, watch)
        kept = detector.write(folder)
    if kept:
        told += (
            f"\nThe previous calibration is kept. To go back, copy {kept} over {storage.SPEC_FILE}."
        )
    return told


def calibrate_copy(path: Path, out: Path, request: Request, watch: Watcher) -> str:
    detector = FittedDetector.load(path)
    told, _ = request.apply(detector, watch)
    detector.save(out, with_gallery=True, may_recalibrate=False)
    return f"{told}\nThe calibrated detector is in {out}."
