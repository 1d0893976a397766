"""Choosing the members again, from the distribution that was learned, as new defects get known."""

import logging
from itertools import product

import torch

from ...data.source import Source
from ...detection.calibration import calibration_of
from ...detection.fitted import FittedDetector
from ...detection.readers import PhotoReader
from ...detection.spec import MemberSpec
from ...files import write_json
from ...progress import Watcher
from ...search.distribution import ArchitectureDistribution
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
    cache.add_all(names, defects, scales, old.reader.observer, watch)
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
    if plan.calibration:
        scored = as_if_unseen(cache, scorer, plan.calibration, watch, "calibrate")
        numbers = [f"item {item}" for item in plan.calibration]
        calibration |= calibration_of(scored, numbers, old.spec.false_alarm_rate)
    if accepted := cache.accepted():
        correct(
            scorer.inspector, (cache.looks(name, spec.wanted) for name in accepted), len(accepted)
        )

    log.info("The members now look at:\n" + "\n".join(f"  {member}" for member in members))
    if old.spec.calibrated:
        log.warning("New members are calibrated on the fit's photos. Repeat your `nads calibrate`.")
    sight = {members[0].scale: [members[0].layer]}
    embeddings = [
        torch.stack([own[members[0].layer].mean((2, 3)) for _, own in cache.looks(good(i), sight)])
        for i in cache.references(scales)[: len(old.spec.references)]
    ]
    gallery = old.gallery._replace(embeddings=torch.cat([own.mean(0) for own in embeddings]).cpu())
    changes = {"inspection": spec, "calibration_keys": plan.calibration_keys, **calibration}
    changes |= {"calibrated": None, "float32_calibration": None}
    reader = PhotoReader(plan.input, spec)
    return FittedDetector(old.spec.model_copy(update=changes), reader, scorer, gallery)
