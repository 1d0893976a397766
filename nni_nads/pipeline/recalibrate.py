"""`nads calibrate`: a stored detector's p-values, taken from new normal items."""

from pathlib import Path

from ..data.source import Source
from ..detection import storage
from ..detection.calibration import recalibrate
from ..detection.fitted import FittedDetector
from ..progress import Watcher
from .tile_cache import TileCache


def calibrate_in_place(
    path: Path, source: Source, rate: float | None, add: bool, watch: Watcher
) -> str:
    """Gives what changed, in words."""
    folder = storage.locate(path)
    with storage.lock(folder):  # from before it is read, or another's items would be lost
        detector = FittedDetector.load(folder)
        before = detector.spec
        told, items = recalibrate(detector, source, rate, add, watch)
        cache = TileCache.of_finished(folder.resolve().parent)
        if cache and folder.resolve().name == "detector":  # and no copy that lies in the run
            # Members that are chosen later must be calibrated on these photos too.
            earlier = cache.calibration_photos(before) if add else []
            if earlier is not None:
                cache.keep_calibration(detector.spec, earlier, items, watch)
        kept = detector.write(folder)
    if kept:
        told += (
            f"\nThe previous calibration is kept. To go back, copy {kept} over {storage.SPEC_FILE}."
        )
    return told


def calibrate_copy(
    path: Path, out: Path, source: Source, rate: float | None, add: bool, watch: Watcher
) -> str:
    detector = FittedDetector.load(path)
    told, _ = recalibrate(detector, source, rate, add, watch)
    detector.save(out, with_gallery=True, may_recalibrate=False)
    return f"{told}\nThe calibrated detector is in {out}."
