"""The detector of items that are all read at one shape: the method's flows, calibrated.

Rows and small images get the inspection's memory banks beside them.
"""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..common import hardware
from ..common.progress import Watcher
from ..data.batches import spans
from ..data.repeats import Repeats
from ..data.source import Source
from ..detection.calibration import calibrate, screened
from ..detection.conformal import items_needed
from ..detection.fitted import FittedDetector
from ..detection.scored import Scored
from ..detection.scorer import Scorer
from ..detection.spec import WHOLE, DetectorSpec, Term
from ..errors import NadsError, require_nni
from ..extractors import named_extractors, planned_extractor
from ..extractors.extraction import InputSpec
from ..extractors.frame import FRAME
from ..extractors.rows import Standardised
from ..flow.features import spread_of
from ..inspection.corrections import neighbour_distances
from ..inspection.ensemble import PatchEnsemble, PatchEnsembleSpec
from ..inspection.fit import fit_whole_items
from ..inspection.kinds import MAX_CLUSTERED, Kinds, find_kinds
from ..inspection.member import Member, MemberSpec
from ..inspection.plan import descriptors, whole_item_members
from ..inspection.reading import Batch, Features
from ..inspection.tiling import UNTILED
from ..method.cache import RowCache
from ..method.inputs import flow_settings, modelled_extractors
from ..method.limits import check_flows
from ..method.plan import FlowPlan
from ..run.folder import Run
from ..run.plan import Recipe
from ..run.survey import common_plan, commonest_cause, survey, tell_groups
from ..scores import planned_scores
from .assemble import finish
from .gallery import gallery_of
from .split import MIN_VALIDATION, check_enough, fewest_items, split

log = logging.getLogger(__name__)

_MAX_FITTED_VALUES = 8_000_000  # of the items that a memory bank learns from
_MAX_BANK = 16_384  # items
# Flows over pixels rank small images poorly, but see the light and noise that the banks ignore.
_PIXELS_OFFSET = 4.0


class ItemPlan(FlowPlan):
    """The plan of a fit of flows, with any memory banks that are fitted beside them."""

    members: list[MemberSpec] = []  # the memory banks, under the recipe whole-items


def plan_items(
    run: Run, source: Source, recipe: Recipe, backbone: Backbone | None, watch: Watcher
) -> ItemPlan:
    """Survey the items, split them, and settle the extractors and each ensemble's settings."""
    settings, rate = run.settings, run.settings.false_alarm_rate
    check_enough(len(source), rate)
    if settings.latency:
        raise NadsError(f"`latency` is for photos of one product, and the recipe is {recipe}.")
    preview, modelled = modelled_extractors(settings, source.shape, backbone)
    members = whole_item_members(settings, preview.shape) if recipe.name == "whole-items" else []
    names = dict.fromkeys(member.extractor for member in members)
    extractors = modelled | named_extractors(preview, names, descriptors(preview.shape))
    if len(preview.shape) > 1:
        extractors[FRAME] = planned_extractor(preview, FRAME)
    require_nni()
    check_flows(flow_settings(settings, modelled, len(source)), modelled)

    found = survey(run, source, preview.shape, bool(preview.backbone), watch)
    if found.unreadable and len(found.groups) < fewest_items(rate):
        raise NadsError(
            f"Only {len(found.groups)} distinct items can be read, and {fewest_items(rate)} are "
            f"needed. {len(found.unreadable):,} cannot. {commonest_cause(found.unreadable)}"
        )
    training, validation, calibration = split(found.shuffled_groups(run.seed("split")), rate)
    plan = ItemPlan(
        **common_plan(run, source, found, preview.shape),
        recipe=recipe,
        input=InputSpec(
            shape=preview.shape,
            extractors=extractors,
            backbone=preview.backbone.spec if preview.backbone else None,
            precision=hardware.native_precision(settings.precision),
            reading=source.reading,
        ),
        flows=flow_settings(settings, modelled, len(training)),
        members=members,
        training=training,
        validation=_with_few_copies(validation, found.repeats),
        calibration=found.repeats.weighted(calibration),
        seen=found.repeats.keys(training + validation),
        calibration_keys=found.repeats.keys(calibration),
    )
    items = plan.training + plan.validation + plan.calibration
    run.check_disk(
        len(items) * sum(e.bytes_a_position * math.prod(e.shape[1:]) for e in extractors.values())
    )
    log.info(
        f"{len(plan.training):,} items for training, {len(plan.validation):,} for validation and "
        f"{len(plan.calibration):,} for calibration."
    )
    tell_groups(plan, items)
    return plan


def fit_items(run: Run, plan: ItemPlan, source: Source, watch: Watcher) -> None:
    """Fit, calibrate and save the run's detector."""
    require_nni()
    from ..method.fit import fit_flows  # brings NNI and Lightning

    (cache := RowCache(run, plan)).fill(source, watch)
    ensembles: dict[str, Any] = dict(fit_flows(cache, watch))
    if plan.members:
        ensembles[WHOLE] = _memory_banks(cache, plan)
    spec = DetectorSpec.of_run(
        run,
        plan,
        input=plan.input,
        ensembles={name: ensemble.spec for name, ensemble in ensembles.items()},
        default=_default_terms(plan),
        calibration_keys=plan.calibration_keys,
    )
    detector = FittedDetector(spec, cache.extraction, Scorer(spec, ensembles), gallery=None)

    def score(items: Sequence[int], task: str, **keep: bool) -> Scored:
        names, batches = spec.wanted[0], spans(len(items), plan.input.batch_size)
        grids = zip(*(cache.grids(items, name) for name in names), strict=True)
        by_name = (dict(zip(names, features, strict=True)) for features in grids)
        return detector.score_batches(
            map(Batch.of_items, batches, by_name), len(items), watch, task, **keep
        )

    detector.scorer.kinds = kinds = _kinds(cache, spec.describing[1])
    if len(kinds) > 1:
        validation = score(plan.validation, "kinds")
        kinds.level_heat(validation.figures, validation.kinds)

    learned = plan.training + plan.validation
    scored = score(items := learned + plan.calibration, "calibrate", embeddings=True)
    held_out = scored.of(range(len(learned), len(items)))
    names = [source.names[item] for item in plan.calibration]
    rows = screened(detector, held_out, np.isin(plan.calibration, plan.trusted), names)
    groups = [plan.group(plan.calibration[row]) for row in rows]
    calibrate(detector, held_out.of(rows), groups, spec.false_alarm_rate, len(names) - len(rows))

    detector.gallery = gallery_of(
        detector, source, learned, items, scored, [], partial(score, task="suspects", heat=True)
    )
    detector.spec.neighbour_scaling = kinds.scaling.tolist() if len(source.shape) == 1 else [1.0]
    detector.spec.neighbour_distances = neighbour_distances(
        detector.gallery.embeddings * kinds.scaling.cpu()
    )
    finish(run, detector, [names[row] for row in rows], watch)
    shutil.rmtree(run.cache, ignore_errors=True)


@torch.no_grad()
def _memory_banks(cache: RowCache, plan: ItemPlan) -> PatchEnsemble:
    """Fit a memory bank to each description of the rows or small images."""
    items = plan.training[: min(_MAX_BANK, _MAX_FITTED_VALUES // max(plan.input.shape))]
    members = [
        fit_whole_items(spec, torch.cat(list(cache.grids(items, spec.extractor))))
        for spec in plan.members
    ]
    scores = {"peak": planned_scores(cache.run.settings, "photo")["peak"]}  # flows give the others
    ensemble = PatchEnsemble(PatchEnsembleSpec(members=plan.members, scores=scores), members)

    def held_out_maps(member: Member) -> Iterator[Tensor]:
        for grid in cache.grids(plan.validation, name := member.spec.extractor):
            yield member(Features(UNTILED, {name: grid})).nll

    ensemble.to(hardware.device()).fit(list(zip(*map(held_out_maps, members), strict=True)))
    return ensemble


def _kinds(cache: RowCache, name: str) -> Kinds:
    """Find the kinds of item. They are told apart only if each has enough items to calibrate."""
    plan, learned = cache.plan, cache.plan.training + cache.plan.validation
    grids = cache.grids(learned + plan.calibration, name)
    embeddings = torch.cat([plan.input.extractors[name].embed(grid).cpu() for grid in grids])
    scaling = torch.ones(embeddings.shape[1])
    if len(plan.input.shape) == 1:  # the columns of rows have units of their own
        scaling = 1 / spread_of(embeddings[: min(len(learned), MAX_CLUSTERED)])
    kinds = find_kinds(embeddings * scaling, list(map(plan.group, learned)))
    held = dict(zip(map(plan.group, plan.calibration), kinds[len(learned) :].tolist(), strict=True))
    counts = np.bincount(list(held.values()), minlength=int(kinds.max()) + 1)
    if counts.min() < items_needed(cache.run.settings.false_alarm_rate):
        kinds.zero_()
    embeddings, kinds = embeddings[: len(learned)], kinds[: len(learned)]
    by_kind = [embeddings[kinds == kind] for kind in kinds.unique()]
    return Kinds.fit(by_kind, scaling).to(hardware.device())


def _default_terms(plan: ItemPlan) -> list[Term]:
    """Return the scores whose largest is the score `default`."""
    columns = plan.input.extractors.get("standardised")
    if isinstance(columns, Standardised) and len(columns.spread) < plan.input.shape[0]:
        # Columns of one unit pile up at the ends of their range, which flows model poorly.
        return [Term(ensemble=WHOLE, score="peak")]
    offset = _PIXELS_OFFSET if plan.members and "pixels" in plan.flows else 0.0
    terms = [Term(ensemble=WHOLE, score="peak")] * bool(plan.members) + [
        Term(ensemble=name, score=score, offset=offset)
        for name in plan.flows
        for score in plan.input.extractors[name].default_scores
    ]
    return terms or [Term(ensemble=name, score="likelihood") for name in plan.flows]


def _with_few_copies(items: list[int], repeats: Repeats) -> list[int]:
    """Cap the exact copies of each item, so that a common one does not set the scores' scale."""
    counts: Counter[bytes] = Counter()
    kept = []
    for item in items:
        counts[repeats.contents[item]] += 1
        if counts[repeats.contents[item]] <= MIN_VALIDATION:
            kept.append(item)
    return kept
