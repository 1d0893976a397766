"""The last stage: keep the flows that help, join the members, and calibrate."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import hardware
from ...data.source import Source
from ...detection import conformal
from ...detection.fitted import FittedDetector
from ...detection.inspector import Inspector, restored_density, surprise_maps, usual_of
from ...detection.patch_density import PatchDensity
from ...detection.readers import PhotoReader
from ...detection.scorer import FittedScore, Scorer
from ...detection.scoring import score_batches
from ...detection.spec import PHOTO, FlowSpec, InspectionSpec, MemberSpec, Term
from ...detection.storage import read_tensors
from ...files import read_json, write_json
from ...progress import Progress, Watcher
from ...scores import Evidence, Score, planned_scores
from ..assemble import detector_spec
from ..jury import Jury
from ..plan import Plan
from ..run import ASSEMBLE, SEARCH, Run
from ..suspects import gallery_of
from .features import FeatureCache, good
from .few import cross_validated_maps, estimate_of, estimated
from .judging import HOTTEST, Maps, maps_of, ready_maps, set_scores
from .member import chosen_members
from .planning import SEEN_SHARE

log = logging.getLogger(__name__)

_MAX_HEAT_SIDE = 256
_MIN_FOR_ALL_SCORES = 8  # normal photos, from which the other scores learn what is usual
_SMALL_DEFECT = 10  # pixels; a detector that misses larger ones says so, unless that was asked for


@torch.no_grad()
def assemble_inspection(run: Run, plan: Plan, source: Source, watch: Watcher) -> FittedDetector:
    cache, rate = FeatureCache(run, plan), run.settings.false_alarm_rate
    members, densities = _trained(run)
    cached = [i for i in plan.training if all(cache.has(good(i), m.scale) for m in members)]
    references = cached + plan.validation
    if plan.calibration and plan.validation:
        members, densities, maps = _with_useful_flows(run, cache, members, densities)
        normal = plan.validation
    else:
        normal = references
        maps = cross_validated_maps(run, cache, members, densities, normal, watch)

    spec = _inspection_spec(run, plan, members, len(normal))
    usual = [usual_of(own, member.pooling) for own, member in zip(maps, members, strict=True)]
    inspector = Inspector(spec, densities, torch.stack(usual)).to(hardware.device())
    by_photo = [[own.to(hardware.device()) for own in photo] for photo in zip(*maps, strict=True)]
    evidence = Evidence.join([inspector.evidence(photo) for photo in by_photo])
    scores = {name: FittedScore.fit(score, evidence) for name, score in spec.scores.items()}
    default = [Term(view=PHOTO, score="peak")]
    scorer, reader = Scorer({}, {PHOTO: scores}, default, inspector), PhotoReader(plan.input, spec)

    peaks, embeddings = zip(*_as_if_unseen(cache, inspector, references, watch), strict=True)
    suspicion = dict(zip(references, peaks, strict=True))
    if plan.calibration:
        batches = reader.observe(source.subset(plan.calibration))
        scored = score_batches(scorer, batches, len(plan.calibration), watch, "calibrate")
        held_out, estimate = scored.readable(), None
        suspicion |= zip(plan.calibration, scored.scores["default"].tolist(), strict=True)
    else:
        crossed = scorer.joined({PHOTO: evidence})
        held_out = {name: estimated(own.cpu().numpy(), rate) for name, own in crossed.items()}
        estimate = estimate_of(len(normal), rate)
        log.warning(estimate.note)

    suspects = sorted(suspicion, key=suspicion.__getitem__, reverse=True)
    gallery, names = gallery_of(plan, source, references, torch.cat(embeddings), suspects)
    calibration = conformal.calibration(held_out, rate)
    parts = {"ensembles": {}, "inspection": spec, "default": default, "estimate": estimate}
    _tell(run, spec)
    whole = detector_spec(run, plan, calibration=calibration, **parts, **names)
    return FittedDetector(whole, reader, scorer, gallery)


def inspection_metrics(run: Run, detector: FittedDetector) -> dict[str, Any]:
    """Bits per dimension are of what the base densities leave; with no flows there are none."""
    results = [read_json(run.result(stage, PHOTO)) for stage in run.members]
    flows, bases = (
        float(np.mean([result.get(name, 0.0) for result in results]))
        for name in ("held_out_bits_per_dim", "base_bits_per_dim")
    )
    spec = detector.spec.inspection
    assert spec is not None
    return {
        "held_out_waic": -flows,  # members on different features have no variance to speak of
        "bits_per_dim": flows,
        "base_bits_per_dim": bases,
        "effective_size": float(len(results)),
        "parameters": sum(parameter.numel() for parameter in detector.scorer.parameters()),
        "search_seconds": read_json(run.result(SEARCH, PHOTO))["seconds"],
        "smallest_defect": spec.smallest_defect,
        "members": [str(member) for member in spec.members],
    }


def _trained(run: Run) -> tuple[list[MemberSpec], list[PatchDensity]]:
    members, densities = [], []
    for stage, member in zip(run.members, chosen_members(run), strict=True):
        flow = read_json(run.result(stage, PHOTO))["flow"]
        members.append(member.model_copy(update={"flow": flow and FlowSpec(**flow)}))
        densities.append(restored_density(members[-1], read_tensors(run.weights(stage, PHOTO))))
    return members, densities


def _with_useful_flows(
    run: Run, cache: FeatureCache, members: Sequence[MemberSpec], densities: Sequence[PatchDensity]
) -> tuple[list[MemberSpec], list[PatchDensity], list[Maps]]:
    """A better likelihood need not detect better, so a flow stays only if the labels say so.

    Also gives each member's maps of the good judged photos.
    """
    jury = Jury.of(cache.judged())
    plain = [member.model_copy(update={"flow": None}) for member in members]
    pairs = [(density.with_flow(None), density) for density in densities]
    maps = [
        maps_of(cache, jury.names, m.scale, m.layer, own)
        for m, own in zip(members, pairs, strict=True)
    ]
    ready = [
        [ready_maps(jury, x, m.pooling) for x in own] for m, own in zip(members, maps, strict=True)
    ]

    def judge(flowing: list[bool]) -> np.ndarray:
        chosen = [own[has_flow] for own, has_flow in zip(ready, flowing, strict=True)]
        return jury.log_likelihoods(set_scores(jury, chosen, [member.scale for member in members]))

    flowing, gains = [False] * len(members), []
    for m in range(len(members)):
        trial = [*flowing[:m], True, *flowing[m + 1 :]]
        differences = judge(trial) - judge(flowing)
        gains.append(float(differences.mean()))
        if Jury.is_gain(differences - jury.doubt):
            flowing = trial
    write_json(run.result(ASSEMBLE, PHOTO), {"flow_gains": gains})
    kept = list(enumerate(flowing))
    return (
        [members[m] if has_flow else plain[m] for m, has_flow in kept],
        [pairs[m][has_flow] for m, has_flow in kept],
        [maps[m][has_flow][: jury.good] for m, has_flow in kept],
    )


def _inspection_spec(
    run: Run, plan: Plan, members: list[MemberSpec], normal: int
) -> InspectionSpec:
    own = plan.inspection
    assert own is not None
    scores: dict[str, Score] = planned_scores(run.settings, "photo")
    if normal < _MIN_FOR_ALL_SCORES:
        del scores["typicality"]
    finest = max(member.scale for member in members)
    height, width = (min(side, _MAX_HEAT_SIDE) for side in plan.input.shape[1:])
    return InspectionSpec(
        optics=own.optics,
        layers=own.layers,
        members=members,
        hottest=HOTTEST,
        heat_size=(height, width),
        smallest_defect=math.ceil(round(SEEN_SHARE * own.optics.pixels_a_position(finest), 6)),
        distribution=read_json(run.result(SEARCH, PHOTO))["distribution"],
        scores=scores,
    )


def _as_if_unseen(
    cache: FeatureCache, inspector: Inspector, items: list[int], watch: Watcher
) -> Iterator[tuple[float, Tensor]]:
    """Each item's peak with no memory of its own group, and its embedding."""
    spec = inspector.spec
    for done, item in enumerate(items, 1):
        looks, group = cache.looks(good(item), spec.wanted), cache.own.groups[item]
        maps, embedding = surprise_maps(spec.members, inspector.densities, looks, without=group)
        yield inspector.evidence(maps).peak.item(), embedding.cpu()
        watch(Progress("suspects", done, len(items)))


def _tell(run: Run, spec: InspectionSpec) -> None:
    log.info("The members look at:\n" + "\n".join(f"  {member}" for member in spec.members))
    height, width = spec.optics.typical
    seen = (
        f"It sees defects from about {spec.smallest_defect:g} pixels across, on {width}x{height}."
    )
    if run.settings.smallest_defect is None and spec.smallest_defect > _SMALL_DEFECT:
        log.warning(f"{seen} For smaller ones, fit again with --smallest-defect PIXELS.")
    else:
        log.info(seen)
