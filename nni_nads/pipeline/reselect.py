"""Choosing the members again, from the distribution that was learned, as new defects get known."""

import logging
from collections.abc import Sequence

import torch

from ..data.source import Source
from ..detection.calibration import calibrate
from ..detection.corrections import accept_patches
from ..detection.fitted import FittedDetector
from ..detection.scoring import Scored
from ..extractors.extraction import Batch
from ..progress import Progress, Watcher
from .assemble import joined
from .cache import Entry
from .candidates import Candidates
from .fitting import fit_member
from .plan import PHOTO
from .run import SEARCH
from .search import learned_distribution
from .selection import improved
from .tile_cache import TileCache, numbered

log = logging.getLogger(__name__)


@torch.no_grad()
def reselected(
    cache: TileCache, old: FittedDetector, defects: Source, watch: Watcher
) -> FittedDetector:
    """`old`, unless other members serve better. They keep to its scales, which the cache holds."""
    run, plan, scales, listing = cache.run, cache.plan, list(old.spec.wanted), cache.listing()
    known = numbered("known", range(len(listing["known"]), len(listing["known"]) + len(defects)))
    cache.add(known, defects, scales, watch)
    cache.write_listing(listing | {"known": listing["known"] + known})
    for done, entry in enumerate(references := cache.entries(plan.references(scales)), 1):
        cache.extract([entry], scales)
        watch(Progress("features", done, len(references)))

    ensemble = plan.ensembles[PHOTO].model_copy(deep=True)
    ensemble.choices["scale"] = list(map(str, scales))
    present = [member.with_flow() for member in old.scorer.members]
    kept = {member.spec: member for member in present}
    seed = run.seed(SEARCH, "members", len(listing["known"]) + len(known))
    specs = improved(
        [member.spec for member in present], plan, ensemble, learned_distribution(run, PHOTO),
        Candidates(cache, ensemble, watch), torch.Generator().manual_seed(seed),
    )  # fmt: skip
    if set(specs) == set(kept):
        log.info("No other members find the known defects better, so these stay.")
        return old
    items = plan.fitted if plan.calibration else lambda scale: plan.references([scale])
    members = [
        kept[own].with_flow()
        if own in kept
        else fit_member(cache, own, items(own.scale), run.seed(str(own)))
        for own in specs
    ]
    new = joined(cache, {PHOTO: members}, watch)
    changed = ("ensembles", "inspection", "calibration", "heat_calibration", "float32_calibration")
    new.spec = old.spec.model_copy(update={field: getattr(new.spec, field) for field in changed})

    # In the order of the first time: a calibration knew the corrections that came before it.
    calibrated = old.spec.calibrated or ""
    earlier = sum(update.normal for update in old.spec.updates if update.date <= calibrated)
    _accept(cache, new, listing["accepted"][:earlier])
    _calibrate_as_before(cache, new, watch)
    _accept(cache, new, listing["accepted"][earlier:])
    if gallery := old.gallery:
        batches = cache.batches(references[: len(gallery.references)], new.spec.wanted)
        scored = new.score_batches(
            batches, len(gallery.references), watch, "gallery", embeddings=True
        )
        gallery.tensors["embeddings"], new.gallery = scored.embeddings, gallery
    log.info("The members now look at:\n" + "\n".join(f"  {own}" for own in specs))
    return new


def _accept(cache: TileCache, detector: FittedDetector, entries: Sequence[Entry]) -> None:
    if entries:
        photos = (cache.features(entry, detector.spec.wanted) for entry in entries)
        accept_patches(detector.scorer.members, photos, len(entries))


def _calibrate_as_before(cache: TileCache, new: FittedDetector, watch: Watcher) -> None:
    """On the photos of the last calibration: the fit's, those of a later day, or both."""
    entries, wanted = cache.calibration_photos(new.spec), new.spec.wanted
    if not entries:
        return  # the estimate stands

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
    calibrate(
        new, scored, from_pixels if all(cache.has_pixels(e, wanted) for e in entries) else None
    )
