"""The plan of a search for defects: the scales and the splits."""

import logging
import math
from collections import defaultdict

import numpy as np
import torch

from ... import hardware, presets
from ...backbones.backbone import Backbone
from ...data.source import Source
from ...detection.conformal import items_needed
from ...errors import NadsError
from ...flow.operations import extended
from ...progress import Watcher
from ...scores import planned_scores
from ...settings import Settings
from ...views.observer import InputSpec
from ...views.optics import Optics, side_of
from ..forecast import check_disk
from ..memory import check_memory
from ..plan import InspectionPlan, Plan, fingerprint
from ..run import Run
from ..survey import known_defects
from .likeness import likeness_of
from .member import CROP

log = logging.getLogger(__name__)

SEEN_SHARE = 0.5  # of a position's side, which a defect must span to be seen
_SCALES = (224, 448)
_MAX_POSITIONS = 300_000  # of one photo
_MIN_MADE, _MAX_MADE_POSITIONS = 14, 2_000_000  # the search holds many maps of each made outlier
_MAX_SIZE_RATIO = 2  # of a photo's side to the typical one, before it is zoomed differently
_CALIBRATION_SHARE, _VALIDATION_SHARE = 0.15, 0.25
_MIN_LEFT = 60  # photos to fit on; with fewer, holding any out costs more than a guarantee is worth
_MIN_GROUPS_TO_SEARCH = 6


def plan_inspection(run: Run, source: Source, backbone: Backbone, watch: Watcher) -> Plan:
    settings = run.settings
    planned_scores(settings, "photo")  # these two refuse an unknown name
    extended({}, settings.extra_operations)
    known = known_defects(run, source.reading)
    likeness = likeness_of(run, source, known, watch)
    repeats, groups, items = likeness.repeats, likeness.groups, likeness.repeats.units
    sizes = {item: likeness.glances[item].size for item in items}

    heights, widths = zip(*sizes.values(), strict=True)
    typical = (round(np.median(heights)), round(np.median(widths)))
    sides, side = [side_of(size) for size in sizes.values()], side_of(typical)
    scales = _scales(settings, side, backbone.network.stride)
    optics = Optics(
        typical=typical,
        sides=(max(min(sides), side / _MAX_SIZE_RATIO), min(max(sides), side * _MAX_SIZE_RATIO)),
        finest=scales[-1],
        cell=backbone.network.stride,
    )
    budget = presets.BUDGETS[settings.preset]
    affordable = _MAX_MADE_POSITIONS // math.prod(optics.grid(typical, optics.finest))
    inspection = InspectionPlan(
        optics=optics,
        scales=scales,
        layers=backbone.network.searched_layers(),
        groups=groups,
        sizes=sizes,
        budget=budget._replace(made=min(budget.made, max(_MIN_MADE, affordable))),
        search=presets.filled(settings, presets.WHERE, space="defects"),
        flows=presets.filled(settings, presets.REMAINDERS, space="feature-map"),
    )
    training, validation, calibration = _split(run, inspection, items)
    references = inspection.affordable(training, scales[0]) + validation
    inspection.overlapped = likeness.overlapped(references, repeats.weighted(calibration))
    if known is not None and not validation:
        raise NadsError(
            f"Known defects guide the search, which needs {_MIN_GROUPS_TO_SEARCH} good photos of "
            f"different parts, and there are {len({groups[item] for item in training})}. Add good "
            "photos, or leave out `defects` and check the detector with `nads evaluate`."
        )
    heat_size = settings.size or (presets.BACKBONE_SIDE, presets.BACKBONE_SIDE)
    plan = Plan(
        fingerprint=fingerprint(source),
        input=InputSpec(
            shape=(3, *heat_size),
            views={},
            backbone=backbone.spec,
            precision=hardware.native_precision(settings.precision),
            reading=source.reading,
        ),
        views={},
        training=training,
        validation=validation,
        calibration=repeats.weighted(calibration),
        seen=repeats.keys(training + validation),
        calibration_keys=repeats.keys(calibration),
        unreadable=likeness.unreadable,
        inspection=inspection,
        defects=None if known is None else fingerprint(known),
    )
    blank = torch.zeros(1, 3, presets.BACKBONE_SIDE, presets.BACKBONE_SIDE, dtype=torch.uint8)
    channels = [own.shape[1] for own in backbone(blank, list(inspection.layers.values()))]
    check_memory(inspection.flows, (max(channels), CROP, CROP))
    check_disk(run, 2 * sum(channels) * _cached_patches(plan, inspection, len(known or ())))
    use = f"{len(calibration):,} for calibration" if calibration else "all for cross-validation"
    log.info(
        f"Searching for defects. Good photos: {len(items):,}, or {len(set(groups.values())):,} "
        f"with near duplicates counted once; {len(validation):,} to judge the search by, and {use}."
    )
    return plan


def _scales(settings: Settings, side: float, cell: int) -> list[int]:
    usual = (round(side_of(settings.size)),) if settings.size else _SCALES
    if settings.smallest_defect is None:
        return list(usual)
    needed = math.ceil(SEEN_SHARE * cell * side / settings.smallest_defect)
    if (positions := (needed / cell) ** 2) > _MAX_POSITIONS:
        least = math.ceil(SEEN_SHARE * side / math.sqrt(_MAX_POSITIONS))
        raise NadsError(
            f"Defects of {settings.smallest_defect:g} pixels would take {positions:,.0f} "
            f"patches a photo, and the limit is {_MAX_POSITIONS:,}. Raise smallest_defect to "
            f"{least}, or crop the photos."
        )
    finest = next((scale for scale in usual if scale >= needed), needed)
    return [*(scale for scale in usual if 1.4 * scale < finest), finest]


def _split(run: Run, plan: InspectionPlan, items: list[int]) -> tuple[list[int], ...]:
    """Training, validation and calibration items. Few photos give no calibration items."""
    by_group = defaultdict(list)
    for item in items:
        by_group[plan.groups[item]].append(item)
    rng = np.random.default_rng(run.seed("split"))
    bundles = [rng.permutation(own).tolist() for own in by_group.values()]
    bundles = [bundles[i] for i in rng.permutation(len(bundles))]

    # Near duplicates count once towards the guarantee.
    needed = items_needed(run.settings.false_alarm_rate)
    held = max(needed, round(_CALIBRATION_SHARE * len(bundles)))
    if sum(map(len, bundles[held:])) < _MIN_LEFT:
        held = 0
    calibration, bundles = _in_turn(bundles[:held]), bundles[held:]
    if len(bundles) < _MIN_GROUPS_TO_SEARCH:
        return _in_turn(bundles), [], calibration

    # Up to two photos of a group: more would add little, and each costs features at every scale.
    most = round(_VALIDATION_SHARE * len(bundles))
    offered = [item for bundle in bundles[:most] for item in bundle[:2]]
    validation = plan.within(offered, plan.scales[-1], plan.budget.validation_patches, at_least=4)
    taken = {plan.groups[item] for item in validation}
    training = _in_turn([bundle for bundle in bundles if plan.groups[bundle[0]] not in taken])
    return training, validation, calibration


def _in_turn(bundles: list[list[int]]) -> list[int]:
    """One item of each group, then a second of each: where a budget ends, variety came first."""
    ranked = [(rank, item) for bundle in bundles for rank, item in enumerate(bundle)]
    return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]


def _cached_patches(plan: Plan, own: InspectionPlan, known: int) -> int:
    patches = 0
    for scale in own.scales:
        each = math.prod(own.optics.grid(own.optics.typical, scale))
        patches += min(each * len(plan.training), max(own.budget.training_patches, 4 * each))
        patches += each * (len(plan.validation) + known)
        patches += own.budget.made * min(each, own.optics.max_untiled**2)
    return patches + each * len(plan.calibration)
