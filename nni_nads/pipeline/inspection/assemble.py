"""The last stage: keep the flows that help, join the members, and calibrate."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import hardware
from ...data.source import Source
from ...detection.calibration import calibration_of
from ...detection.fitted import FittedDetector
from ...detection.gallery import MAX_SUSPECTS
from ...detection.inspector import Inspector, restored_density, usual_of
from ...detection.patch_density import PatchDensity, surprise_of
from ...detection.readers import PhotoReader
from ...detection.scorer import FORGOTTEN, FittedScore, Scorer
from ...detection.scoring import Observed, Scored, figures_of, score_batches
from ...detection.spec import PHOTO, FlowSpec, InspectionSpec, MemberSpec, Term
from ...detection.storage import read_tensors
from ...files import read_json, write_json
from ...progress import Watcher
from ...scores import Evidence, Score, planned_scores
from ...views.optics import Tile
from ...views.patches import Looks
from ..assemble import detector_spec
from ..jury import Jury, in_bits
from ..plan import Plan
from ..run import ASSEMBLE, SEARCH, Run
from ..suspects import gallery_of
from .features import FeatureCache, good, held
from .few import cross_validated_maps, estimate_of, estimated
from .judging import HOTTEST, Maps, backbone_work, label_bits, maps_of, ready_maps, set_scores
from .member import chosen_members, fitted_base
from .planning import SEEN_SHARE

log = logging.getLogger(__name__)

_MAX_HEAT_SIDE = 256
_SURROUND, _GLARE = 8.0, 4.0
_MIN_FOR_ALL_SCORES = 8  # normal photos, from which the other scores learn what is usual
_SMALL_DEFECT = 10  # pixels; a detector that misses larger ones says so, unless that was asked for


@torch.no_grad()
def assemble_inspection(run: Run, plan: Plan, source: Source, watch: Watcher) -> FittedDetector:
    cache, (members, densities), maps = FeatureCache(run, plan), _trained(run), None
    if plan.calibration and plan.validation:
        members, densities, maps = _with_useful_flows(run, cache, members, densities)
    elif plan.validation:  # these densities have seen the judged photos, so others stand in
        seeds = (run.seed(stage, "patches") for stage in run.members)
        pairs = zip(members, seeds, strict=True)
        unaware = [fitted_base(cache, m, cache.training(m.scale), seed) for m, seed in pairs]
        write_json(run.result(ASSEMBLE, PHOTO), {"label_bits": label_bits(cache, members, unaware)})
    scorer, calibration = joined(run, cache, members, densities, maps, watch)
    assert scorer.inspector is not None
    spec, references = scorer.inspector.spec, cache.references(m.scale for m in members)
    reader, held_out = PhotoReader(plan.input, spec), source.subset(plan.calibration)
    names = [held(item) for item in plan.calibration]
    cache.observer = reader.observer
    cache.add_all(names, held_out, list(spec.wanted), watch)
    cache.extract_all(names, list(spec.wanted), watch)

    def unseen(items: list[int], task: str, **keep: bool) -> Scored:
        cached = (held(item) if item in plan.calibration else good(item) for item in items)
        photos = [
            (cache.looks(name, spec.wanted), cache.own.akin(item))
            for name, item in zip(cached, items, strict=True)
        ]
        return as_if_unseen(scorer, photos, watch, task, **keep)

    items = references + plan.calibration
    scored = unseen(items, "calibrate", embeddings=True)
    if plan.calibration:
        held_scores = scored.of(range(len(references), len(items)))
        calibration |= calibration_of(held_scores, held_out.names, run.settings.false_alarm_rate)
    suspects = [items[k] for k in np.argsort(-scored.scores["default"])[:MAX_SUSPECTS]]
    embeddings, seen = torch.cat(scored.embeddings), unseen(suspects, "suspects", heat=True)
    gallery, shown = gallery_of(source, references, embeddings, suspects, seen)
    _tell(run, spec)
    parts = {"ensembles": {}, "inspection": spec, "default": scorer.terms["default"]}
    return FittedDetector(
        detector_spec(run, plan, **parts, **calibration, **shown), reader, scorer, gallery
    )


def joined(
    run: Run,
    cache: FeatureCache,
    members: list[MemberSpec],
    densities: list[PatchDensity],
    maps: list[Maps] | None,
    watch: Watcher,
) -> tuple[Scorer, dict[str, Any]]:
    """The members as one scorer, given their `maps` of the validation photos if those were held
    out. Also the spec's `estimate`, and with no calibration photos, an estimated calibration.
    """
    plan, rate = cache.plan, run.settings.false_alarm_rate
    if maps is None:
        normal = cache.references(member.scale for member in members)
        maps = cross_validated_maps(run, cache, members, densities, normal, watch)
    spec = _inspection_spec(run, plan, members, len(maps[0]))
    usual = [usual_of(own, member.pooling) for own, member in zip(maps, members, strict=True)]
    inspector = Inspector(spec, densities, torch.stack(usual)).to(hardware.device())
    by_photo = [[own.to(hardware.device()) for own in photo] for photo in zip(*maps, strict=True)]
    evidence = {PHOTO: Evidence.join([inspector.evidence(photo) for photo in by_photo])}
    scores = {name: FittedScore.fit(score, evidence[PHOTO]) for name, score in spec.scores.items()}
    default, region = [Term(view=PHOTO, score="peak")], plan.input.reading.region
    scorer = Scorer({}, {PHOTO: scores}, default, inspector, region=region)
    if estimate := estimate_of(plan, len(by_photo), rate):
        log.warning(estimate.note)
    if plan.calibration:
        return scorer, {"estimate": estimate}

    def estimates(columns: Mapping[str, Tensor]) -> dict[str, list[float]]:
        own = {name: estimated(values.cpu().numpy(), rate) for name, values in columns.items()}
        return {name: sorted(values.tolist()) for name, values in own.items()}

    heat = scorer.heat(evidence)
    assert heat is not None
    return scorer, {
        "calibration": estimates(scorer.joined(evidence)),
        "heat_calibration": estimates(figures_of(heat, region)),
        "estimate": estimate,
    }


def as_if_unseen(
    scorer: Scorer,
    photos: Sequence[tuple[Looks, list[int]]],
    watch: Watcher,
    task: str,
    **keep: bool,
) -> Scored:
    """Each photo's scores, with no memory of the groups that are given beside it."""
    batches = (
        Observed(range(row, row + 1), {PHOTO: looks, FORGOTTEN: groups}, {})
        for row, (looks, groups) in enumerate(photos)
    )
    return score_batches(scorer, batches, len(photos), watch, task, **keep)


def inspection_metrics(run: Run, detector: FittedDetector) -> dict[str, Any]:
    """WAIC is of the held-out photos' labels, under the members as they were kept.

    Bits per dimension are of the flows that were tried, on what the base densities leave.
    """
    results = [read_json(run.result(stage, PHOTO)) for stage in run.members]
    flows, bases = (
        float(np.mean([result.get(name, 0.0) for result in results]))
        for name in ("held_out_bits_per_dim", "base_bits_per_dim")
    )
    spec = detector.spec.inspection
    assert spec is not None
    assembled = read_json(path) if (path := run.result(ASSEMBLE, PHOTO)).exists() else {}
    waic = {"held_out_waic": -assembled["label_bits"]} if "label_bits" in assembled else {}
    return waic | {
        "bits_per_dim": flows,
        "base_bits_per_dim": bases,
        "effective_size": float(len(results)),
        "parameters": sum(parameter.numel() for parameter in detector.scorer.parameters()),
        "search_seconds": read_json(run.result(SEARCH, PHOTO))["seconds"],
        "backbone_work": backbone_work(spec.layers, (member.sight for member in spec.members)),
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


class _WithoutAndWith(nn.Module):
    """A density's map without its flow, and with it, from one search for the nearest centres."""

    def __init__(self, density: PatchDensity) -> None:
        super().__init__()
        self.density = density

    def forward(self, features: Tensor, tile: Tile, without: Sequence[int]) -> Tensor:
        z = self.density.remainders(features, tile, without)
        return torch.cat([surprise_of(z, tile, flow) for flow in (None, self.density.flow)])


def _with_useful_flows(
    run: Run, cache: FeatureCache, members: Sequence[MemberSpec], densities: Sequence[PatchDensity]
) -> tuple[list[MemberSpec], list[PatchDensity], list[Maps]]:
    """A better likelihood need not detect better, so a flow stays only if the labels say so.

    Also gives each member's maps of the good judged photos.
    """
    jury = Jury.of(cache.judged())
    plain = [member.model_copy(update={"flow": None}) for member in members]
    pairs = [(density.with_flow(None), density) for density in densities]
    maps = []
    for member, density in zip(members, densities, strict=True):
        (both,) = maps_of(cache, jury.names, member.scale, member.layer, [_WithoutAndWith(density)])
        maps.append([[own[k : k + 1] for own in both] for k in (0, 1)])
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
    write_json(
        run.result(ASSEMBLE, PHOTO), {"flow_gains": gains, "label_bits": in_bits(judge(flowing))}
    )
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
        surround=_SURROUND,
        glare=_GLARE,
        heat_size=(height, width),
        smallest_defect=math.ceil(round(SEEN_SHARE * own.optics.pixels_a_position(finest), 6)),
        distribution=read_json(run.result(SEARCH, PHOTO))["distribution"],
        scores=scores,
    )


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
