"""Choosing the members again, as new defects get known."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from .. import presets
from ..data.source import Source
from ..detection.calibration import calibrate
from ..detection.fitted import FittedDetector
from ..detection.operating_point import set_rate
from ..detection.scoring import Scored
from ..detection.spec import DetectorSpec, MemberSpec
from ..detection.words import in_words
from ..extractors.extraction import Batch
from ..progress import Progress, Watcher
from .accepting import accept_photos
from .assemble import Assembly
from .cache import Entry
from .job import Result
from .members import closed_form
from .plan import PHOTO, EnsemblePlan
from .run import SEARCH
from .search import screening, search_members
from .tile_cache import TileCache, numbered
from .trade import trades

log = logging.getLogger(__name__)


@torch.no_grad()
def reselected(
    cache: TileCache, old: FittedDetector, defects: Source, watch: Watcher
) -> FittedDetector:
    """A successor to `old`. Its members keep to the old scales, which the cache holds."""
    run, plan, scales, listing = cache.run, cache.plan, list(old.spec.wanted), cache.listing()
    known = numbered("known", range(len(listing["known"]), len(listing["known"]) + len(defects)))
    cache.add(known, defects, wanted := cache.everything_at(scales), watch)
    cache.write_listing(listing | {"known": listing["known"] + known})
    for done, entry in enumerate(references := cache.entries(plan.references(scales)), 1):
        cache.extract(entry, wanted)
        watch(Progress("features", done, len(references)))

    found = _searched_again(cache, scales, watch)
    specs = [MemberSpec(**own) for own in found["members"]]
    trained = [closed_form(cache, own, run.seed(str(own)), watch) for own in specs]
    assembly = Assembly(cache, {PHOTO: trained}, screening(cache, watch), watch)
    new = assembly.detector
    new.spec.ensembles[PHOTO].distribution = found["distribution"]
    changed = {
        field: getattr(new.spec, field) for field in ("ensembles", "inspection", "calibration")
    }
    changed["cross_fitted"] = not plan.calibration and (
        old.spec.cross_fitted or not old.spec.calibrated
    )
    new.spec = old.spec.model_copy(
        update=changed | {"anomalies": {}, "accepted_figures": {}, "recall": None}
    )
    entries = cache.entries(assembly.references + plan.calibration)
    scored = assembly.score(entries, "calibrate", embeddings=True)
    if gallery := old.gallery:
        rows = [
            assembly.references.index(item) for item in assembly.good[: len(gallery.references)]
        ]
        gallery.tensors["embeddings"], new.gallery = scored.embeddings[rows], gallery
    assembly.calibrate(scored, [str(k) for k in range(1 + max(plan.sizes))], None)

    # In the order of the first time: a calibration knew the corrections that came before it.
    calibrated = old.spec.calibrated or ""
    earlier = sum(update.normal for update in old.spec.updates if update.date <= calibrated)
    _accept(cache, new, listing["accepted"][:earlier], watch)
    _calibrate_as_before(cache, old.spec, new, watch)
    _accept(cache, new, listing["accepted"][earlier:], watch)
    if new.spec.inspection:
        new.spec.inspection.trades = trades(trained, cache, defects.subset([0]))
    log.info("\n  ".join(["What it now looks at:", *in_words(new.spec)]))
    return new


def _searched_again(cache: TileCache, scales: list[int], watch: Watcher) -> Result:
    run, name = cache.run, f"{PHOTO}-with-{len(cache.listing()['known'])}-defects"
    planned = cache.plan.ensembles[PHOTO]
    fixed = {"space": "defects", "strategy": "nads", "members": planned.settings.members}
    ensemble = EnsemblePlan(
        choices=planned.choices | {"scale": list(map(str, scales))},
        settings=presets.filled(run.settings, presets.DEFECTS, **fixed),
    )
    try:
        return search_members(cache, name, ensemble, watch)
    finally:  # the next update may bring other defects
        run.checkpoint(SEARCH, name).unlink(missing_ok=True)


def _accept(
    cache: TileCache, detector: FittedDetector, entries: Sequence[Entry], watch: Watcher
) -> None:
    if entries:
        accept_photos(
            detector, partial(cache.batches, entries, detector.spec.wanted), len(entries), watch
        )


def _calibrate_as_before(
    cache: TileCache, old: DetectorSpec, new: FittedDetector, watch: Watcher
) -> None:
    """On the photos of the last calibration: the fit's, a later day's, or both."""
    entries, wanted = cache.calibration_photos(old), new.spec.wanted
    if not entries:
        return set_rate(new, old.false_alarm_rate, may_estimate=True)

    def from_pixels(other: FittedDetector) -> Scored:
        batches = (
            Batch(
                range(k, k + 1),
                other.extraction.features(cache.pixels(e, wanted), wanted),
                without=cache.related(e),
            )
            for k, e in enumerate(entries)
        )
        return other.score_batches(batches, len(entries), watch, "calibrate")

    scored = new.score_batches(cache.batches(entries, wanted), len(entries), watch, "calibrate")
    groups = old.calibration_groups[-len(entries) :]
    groups = groups if len(groups) == len(entries) else list(range(len(entries)))
    again = from_pixels if all(cache.has_pixels(entry, wanted) for entry in entries) else None
    is_added = new.spec.cross_fitted
    left_out = max(0, old.left_out - new.spec.left_out * is_added)
    calibrate(new, scored, groups, old.false_alarm_rate, again, left_out, is_added)
