"""The last stage: join the members into ensembles, and those into a calibrated detector."""

import logging
import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import torch

from .. import hardware
from ..data.source import Source
from ..densities.base import Output
from ..detection.calibration import calibrate, estimated, warn_of_far_items
from ..detection.conformal import items_needed
from ..detection.ensemble import Ensemble
from ..detection.fitted import FittedDetector
from ..detection.member import Member, outputs_of
from ..detection.scorer import Scorer
from ..detection.scoring import Scored, figures_of
from ..detection.spec import (
    DetectorSpec,
    EnsembleSpec,
    Estimate,
    HeatSpec,
    InspectionSpec,
    Term,
    now,
    wanted_by,
)
from ..files import write_json
from ..progress import Watcher
from ..scores import Evidence, Score, planned_scores
from .cache import FeatureCache
from .cross_validation import cross_validated_maps
from .fitting import fit_member, maps_of
from .inputs import SEEN_SHARE
from .members import label_bits, trained_member
from .objective import HOTTEST, Labels, in_bits, is_gain
from .plan import WHOLE, Plan
from .run import ASSEMBLE
from .search import learned_distribution
from .suspects import gallery_of

log = logging.getLogger(__name__)

# Flows over pixels rank small images poorly, but see the light and noise that descriptors ignore.
_PIXELS_OFFSET = 4.0
_MAX_HEAT_SIDE, _SURROUND, _CAP = 256, 8.0, 4.0
_MIN_FOR_TYPICALITY = 8  # normal items
_SMALL_DEFECT = 10  # pixels; a detector that misses larger ones says so, unless that was asked for


@torch.no_grad()
def assemble(cache: FeatureCache, source: Source, watch: Watcher) -> FittedDetector:
    run, plan = cache.run, cache.plan
    members = {name: _kept_members(cache, name) for name in plan.ensembles}
    detector = joined(cache, members, watch)
    scales = list(detector.spec.wanted)
    cache.add_calibration(source, scales, watch)
    items = (references := plan.references(scales)) + plan.calibration
    batches = cache.batches(cache.entries(items), detector.spec.wanted)
    scored = detector.score_batches(batches, len(items), watch, "calibrate", embeddings=True)
    if plan.calibration:
        held, held_out = (
            scored.of(range(len(references), len(items))),
            source.subset(plan.calibration),
        )
        warn_of_far_items(held, held_out.names)
        calibrate(detector, held, lambda other: other.score(held_out))
    detector.gallery = gallery_of(cache, detector, source, items, scored, watch)
    _tell(detector.spec, is_size_asked=run.settings.smallest_defect is not None)
    return detector


def joined(
    cache: FeatureCache, members: Mapping[str, Sequence[Member]], watch: Watcher
) -> FittedDetector:
    """Without calibration items it has an estimated calibration, and else none yet."""
    run, plan, rate = cache.run, cache.plan, cache.run.settings.false_alarm_rate
    ensembles, normal = {}, {}
    for name, own in members.items():
        ensembles[name], normal[name] = _fitted_ensemble(cache, name, own, watch)
    scorer = Scorer(ensembles, _default_terms(plan), plan.input.extractors)
    finest = max(member.spec.scale for member in scorer.members)
    patch = plan.input.tiling.patch_pixels(finest) if plan.input.tiling else None
    spec = DetectorSpec(
        version=version("nni-nads"),
        fitted=now(),
        settings={key: value for key, value in run.settings.given().items() if key != "out"},
        recipe=plan.recipe,
        input=plan.input,
        ensembles={name: own.spec for name, own in ensembles.items()},
        inspection=InspectionSpec(smallest_defect=math.ceil(round(SEEN_SHARE * patch, 6)))
        if patch
        else None,
        default=scorer.terms["default"],
        false_alarm_rate=rate,
        calibration={},
        calibration_keys=plan.calibration_keys,
        seen=plan.seen,
        estimate=_estimate(plan, len(next(iter(normal.values())).peak), rate),
    )
    detector = FittedDetector(spec, cache.extraction, scorer, gallery=None)
    if not plan.calibration:
        found = scorer.predict(normal)
        columns = (found.scores, figures_of(found.heat, plan.input.reading.region))
        scores, figures = (
            {k: estimated(v.cpu().numpy(), rate) for k, v in c.items()} for c in columns
        )
        calibrate(detector, Scored(scores, figures), score_again=None)
    return detector


def _kept_members(cache: FeatureCache, name: str) -> list[Member]:
    """Also notes how well they tell the labelled items apart, if there are any."""
    run, plan = cache.run, cache.plan
    members = [own for stage in run.members if (own := trained_member(cache, stage, name))]
    if plan.ensembles[name].is_of_flows or not plan.validation:
        return members
    if plan.holds_out:
        members, result = _with_useful_flows(cache, members)
    else:  # these members have seen the labelled photos, so others stand in
        unaware = [
            fit_member(cache, own.spec, plan.fitted(own.spec.scale), run.seed(stage, "patches"))
            for stage, own in zip(run.members, members, strict=True)
        ]
        result = {"label_bits": label_bits(cache, unaware)}
    write_json(run.result(ASSEMBLE, name), result)
    return members


def _with_useful_flows(
    cache: FeatureCache, members: Sequence[Member]
) -> tuple[list[Member], dict[str, object]]:
    """A better likelihood need not detect better, so a flow stays only if the labels say so."""
    labels, kept, gains = Labels.of(cache.listing()), [own.with_flow() for own in members], []
    specs, maps = [own.spec for own in kept], [maps_of(cache, labels.entries, [m])[0] for m in kept]
    for k, member in enumerate(members):
        if member.spec.flow:
            changed = [*maps[:k], *maps_of(cache, labels.entries, [member]), *maps[k + 1 :]]
            differences = labels.explained_by(changed, specs) - labels.explained_by(maps, specs)
            gains.append(float(differences.mean()))
            if is_gain(differences - labels.penalty):
                maps, kept[k] = changed, member
    return kept, {"flow_gains": gains, "label_bits": in_bits(labels.explained_by(maps, specs))}


def _fitted_ensemble(
    cache: FeatureCache, name: str, members: Sequence[Member], watch: Watcher
) -> tuple[Ensemble, Evidence]:
    """With its evidence on normal items that its members never saw."""
    plan, own, device = cache.plan, cache.plan.ensembles[name], hardware.device()
    specs, distribution = [m.spec for m in members], learned_distribution(cache.run, name)
    log_weights = torch.zeros(len(members), dtype=torch.float64)
    if own.is_of_flows and own.settings.weighting == "probability":  # equation 5
        log_weights = torch.stack(
            [distribution.log_prob(m.flow.architecture) for m in specs if m.flow]
        )
    height, width = (min(side, _MAX_HEAT_SIDE) for side in (1, *plan.input.shape)[-2:])
    count = len(plan.validation if plan.holds_out else plan.references(m.scale for m in specs))
    spec = EnsembleSpec(
        members=specs,
        weights=log_weights.softmax(0).tolist(),
        distribution=distribution.to_json(),
        hottest=1 if own.is_of_flows else HOTTEST,
        heat=HeatSpec(size=(height, width), surround=_SURROUND, cap=_CAP)
        if plan.input.tiling
        else None,
        scores=_scores(cache, name, count),
    )
    ensemble = Ensemble(spec, members).to(device)
    for flow in ensemble.flows:
        flow.is_bfloat16 = hardware.uses_bfloat16(plan.input.precision)
    if plan.holds_out:
        batches = cache.batches(cache.entries(plan.validation), wanted_by(specs))
        normal = [outputs_of(members, batch.features, batch.without) for batch in batches]
    else:
        by_photo = zip(*cross_validated_maps(cache, members, watch), strict=True)
        normal = [[Output(nll.to(device)) for nll in maps] for maps in by_photo]
    return ensemble, ensemble.fit(normal)


def _scores(cache: FeatureCache, name: str, normal_items: int) -> dict[str, Score]:
    plan, settings = cache.plan, cache.run.settings
    if plan.ensembles[name].is_of_flows:
        return planned_scores(settings, plan.input.extractors[name].form)
    scores = planned_scores(settings, "photo")
    if normal_items < _MIN_FOR_TYPICALITY:
        del scores["typicality"]
    return {"peak": scores["peak"]} if name == WHOLE else scores  # the flows beside give the rest


def _default_terms(plan: Plan) -> list[Term]:
    flows = {k: plan.input.extractors[k] for k, own in plan.ensembles.items() if own.is_of_flows}
    peaks = [Term(ensemble=name, score="peak") for name in plan.ensembles if name not in flows]
    offset = _PIXELS_OFFSET if peaks and "pixels" in flows else 0.0
    terms = [
        Term(ensemble=k, score=s, offset=offset) for k in flows for s in flows[k].default_scores
    ]
    return peaks + terms or [Term(ensemble=name, score="likelihood") for name in flows]


def _estimate(plan: Plan, references: int, rate: float) -> Estimate | None:
    """None where the rate is guaranteed."""
    if not plan.calibration:
        photos = "1 good photo is" if references == 1 else f"{references} good photos are"
        cause = (
            f"{photos} too few to set some aside and guarantee {100 * rate:g}% false alarms, so it "
            "comes from cross-validation"
        )
    elif plan.overlapped:
        cause = "the good photos overlap one another, so those set aside are not really new"
    elif (groups := len(set(map(plan.group, plan.calibration)))) < items_needed(rate):
        cause = f"the items set aside come from only {groups} subfolders or sets of near duplicates"
    else:
        return None
    return Estimate(
        items=len(plan.calibration) or references,
        note=f"The threshold is an estimate: {cause}. For a guarantee, run `nads calibrate` on "
        f"{items_needed(rate)} or more new good {'photos' if plan.input.tiling else 'items'}.",
    )


def _tell(spec: DetectorSpec, is_size_asked: bool) -> None:
    if spec.estimate:
        log.warning(spec.estimate.note)
    if spec.inspection is None or spec.input.tiling is None:
        return
    log.info("The members look at:\n" + "\n".join(f"  {member}" for member in spec.members))
    (height, width), smallest = spec.input.tiling.typical, spec.inspection.smallest_defect
    seen = f"It sees defects from about {smallest:g} pixels across, on {width}x{height}."
    if smallest > _SMALL_DEFECT and not is_size_asked:
        log.warning(f"{seen} For smaller ones, fit again with --smallest-defect PIXELS.")
    else:
        log.info(seen)
