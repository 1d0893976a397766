"""Choosing the members again, from the distribution that was learned, as new defects get known."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from ...data.source import Source
from ...detection.calibration import calibration_of
from ...detection.fitted import FittedDetector
from ...detection.inspector import Inspector
from ...detection.readers import PhotoReader
from ...detection.scoring import Scored
from ...detection.spec import MemberSpec
from ...files import write_json
from ...progress import Watcher
from ...search.distribution import ArchitectureDistribution
from ...views.patches import Look, Looks, PatchObserver
from ..contest import improved
from ..run import SEARCH, Run
from .assemble import as_if_unseen, joined
from .corrections import correct
from .features import FeatureCache, good
from .judging import maps_of
from .member import fitted_base
from .search import trial_of

log = logging.getLogger(__name__)


@torch.no_grad()
def rechosen(
    run: Run, cache: FeatureCache, old: FittedDetector, defects: Source, watch: Watcher
) -> FittedDetector:
    """`old`, unless other members serve better. They keep to its scales, which the cache holds."""
    inspector, plan = old.scorer.inspector, cache.plan
    assert inspector is not None and isinstance(old.reader, PhotoReader)
    scales, judged = list(inspector.spec.wanted), cache.judged()
    names = [f"known-{len(judged['known']) + k}" for k in range(len(defects))]
    cache.add_all(names, defects, scales, watch)
    cache.extract_all([*map(good, cache.references(scales)), *names], scales, watch)
    write_json(run.cache / "judged.json", judged | {"known": judged["known"] + names})

    distribution = ArchitectureDistribution.from_json(inspector.spec.distribution)
    choices = distribution.values | {"scale": list(map(str, scales))}
    architectures = [dict(zip(choices, own, strict=True)) for own in product(*choices.values())]
    log_p = torch.stack([distribution.log_prob(own) for own in architectures])
    present = [member.model_copy(update={"flow": None}) for member in inspector.spec.members]
    everyone = [MemberSpec.model_validate(own) for own in architectures]
    generator = torch.Generator().manual_seed(run.seed(SEARCH, "members", len(judged["known"])))
    trial = trial_of(run, cache, scales, watch)
    members = improved(present, everyone, log_p, trial, generator, run.settings)
    if set(members) == set(present):
        log.info("No other members find the known defects better, so these stay.")
        return old

    densities, maps, kept = [], [], dict(zip(present, inspector.densities, strict=True))
    for member in members:
        if member in kept:
            densities.append(kept[member].with_flow(None))
        else:
            items = cache.training(member.scale) + plan.validation * (not plan.calibration)
            densities.append(fitted_base(cache, member, items, run.seed(str(member))))
        if plan.calibration:
            validation = list(map(good, plan.validation))
            maps += maps_of(cache, validation, member.scale, member.layer, densities[-1:])
    scorer, calibration = joined(run, cache, members, densities, maps or None, watch)
    assert scorer.inspector is not None
    spec = scorer.inspector.spec
    reader = PhotoReader(plan.input, spec)
    changes = {"inspection": spec, "float32_calibration": None, **calibration}
    new = FittedDetector(old.spec.model_copy(update=changes), reader, scorer, old.gallery)
    # In the order of the first time: a calibration knew the corrections that came before it.
    accepted, calibrated = cache.accepted(), old.spec.calibrated or ""
    earlier = sum(update.normal for update in old.spec.updates if update.date <= calibrated)
    _correct(cache, scorer.inspector, accepted[:earlier])
    _calibrate_as_before(cache, old, new, watch)
    _correct(cache, scorer.inspector, accepted[earlier:])
    log.info("The members now look at:\n" + "\n".join(f"  {member}" for member in members))
    if old.gallery:
        sight = {members[0].scale: [members[0].layer]}
        means = [
            torch.stack([f[members[0].layer].mean((2, 3)) for _, f in cache.looks(good(i), sight)])
            for i in cache.references(scales)[: len(old.spec.references)]
        ]
        new.gallery = old.gallery._replace(embeddings=torch.cat([m.mean(0) for m in means]).cpu())
    return new


def _correct(cache: FeatureCache, inspector: Inspector, names: list[str]) -> None:
    if names:
        correct(inspector, (cache.looks(name, inspector.spec.wanted) for name in names), len(names))


def _calibrate_as_before(
    cache: FeatureCache, old: FittedDetector, new: FittedDetector, watch: Watcher
) -> None:
    """On the photos that `old` was last calibrated on: the fit's, those of a later day, or both."""
    assert new.spec.inspection is not None
    names, wanted = cache.calibration_photos(old.spec), new.spec.inspection.wanted
    if not names:
        return  # the estimate stands

    def scored(detector: FittedDetector, looks: Callable[[str], Looks]) -> Scored:
        photos = [(looks(name), cache.overlapped(name)) for name in names]
        return as_if_unseen(detector.scorer, photos, watch, "calibrate")

    def from_pixels(observer: PatchObserver, name: str) -> Looks:
        for scale, layers in wanted.items():
            for tile, key in cache.tiles(name, scale):
                yield Look(tile, observer.features(cache.pixels(key), layers))

    as_fitted = scored(new, partial(cache.looks, wanted=wanted))
    changes = calibration_of(as_fitted, names, old.spec.false_alarm_rate)
    if old.spec.float32_calibration and all(cache.has_pixels(name, wanted) for name in names):
        exact = new.in_float32()
        assert isinstance(exact.reader, PhotoReader)
        scores = scored(exact, partial(from_pixels, exact.reader.observer)).scores
        changes["float32_calibration"] = {k: sorted(own.tolist()) for k, own in scores.items()}
    new.spec = new.spec.model_copy(update=changes | {"estimate": old.spec.estimate})
