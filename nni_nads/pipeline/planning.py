"""A new run's plan: its recipe, its extractors and ensembles, and its split."""

import logging
import math
from collections import Counter
from functools import partial

from .. import presets
from ..data.layouts import matching
from ..data.repeats import Repeats
from ..data.source import Source
from ..densities import find_density
from ..errors import NadsError
from ..extractors import planned_extractor
from ..extractors.colour import COLOUR, Colour
from ..extractors.extraction import InputSpec
from ..extractors.frame import FRAME
from ..flow.operations import extended
from ..progress import Watcher
from ..scores import planned_scores
from ..settings import Settings
from . import inputs
from .latency import Costs, keep_within
from .limits import check_flows
from .plan import PHOTO, Plan, fingerprint
from .prior import fine_scales
from .recipe import choose_recipe
from .run import Run
from .split import MIN_GROUPS_TO_SEARCH, MIN_VALIDATION, check_enough, fewest_items, split
from .survey import Survey, check_known_photos, commonest_cause, known_defects, survey

log = logging.getLogger(__name__)

_MIN_TO_ALIGN, _SEEN_TO_ALIGN = 8, 32  # photos


def new_plan(run: Run, source: Source, watch: Watcher) -> Plan:
    """What cannot work is refused as early as it can be known."""
    settings, rate = run.settings, run.settings.false_alarm_rate
    recipe, backbone = choose_recipe(run, source)
    log.info(f"Recipe: {recipe}.")
    if not (is_tiled := recipe.name == "patches"):
        check_enough(len(source), rate)
        if settings.latency:
            raise NadsError(f"`latency` is for photos of one product, and the recipe is {recipe}.")
    planned_scores(settings, "photo")  # refuses an unknown name
    preview, modelled = inputs.preview_of(settings, recipe, source.shape, backbone)
    candidates = inputs.candidate_extractors(recipe, preview)
    check_flows(inputs.flow_ensembles(settings, modelled, len(source)), modelled)
    extended({}, settings.extra_operations)  # refuses an unknown name
    if settings.recall and run.defects is None:
        raise NadsError("`recall` is set by known bad items. Name those with `defects`.")
    frame = {FRAME: planned_extractor(FRAME, preview)} if len(preview.shape) > 1 else {}
    known = known_defects(run, source.reading)

    found = survey(run, source, None if is_tiled else preview.shape, bool(preview.backbone), watch)
    sizes = {item: found.summaries[item].size for item in found.groups} if is_tiled else {}
    tiling, scales = inputs.tiling_of(preview, list(sizes.values())) if is_tiled else (None, [])
    if tiling and len(sizes) >= _MIN_TO_ALIGN and not settings.region:
        some = list(sizes)[:: math.ceil(len(sizes) / _SEEN_TO_ALIGN)]
        tiling, scales = inputs.aligned_if_better(settings, tiling, scales, map(source.whole, some))
    if known is not None and is_tiled:
        check_known_photos(known, source, found)
    plan = Plan(
        recipe=recipe,
        fingerprint=fingerprint(source),
        defects=None if known is None else fingerprint(known),
        input=InputSpec(
            shape=preview.shape,
            tiling=tiling,
            extractors=modelled | candidates | frame,
            backbone=inputs.backbone_of(preview, tiling),
            precision=inputs.precision_of(preview, tiling),
            reading=source.reading,
        ),
        ensembles=inputs.defect_ensembles(settings, list(candidates), scales),
        budget=presets.budget(
            settings, preview.shape, tiling.patches(tiling.typical, tiling.finest) if tiling else 0
        ),
        groups={item: group for item, group in found.groups.items() if group != item},
        trusted=sorted(found.repeats.common | _trusted(settings, source, found)),
        sizes=sizes,
        unreadable=found.unreadable,
    )
    if settings.latency:
        keep_within(plan, settings, Costs(plan, source))
    if tiling and isinstance(colour := plan.input.extractors.get(COLOUR), Colour):
        plan.input.extractors[COLOUR] = colour.for_scale(fine_scales(plan, plan.scales)[0])
    _split(run, plan, found)
    plan.ensembles = inputs.flow_ensembles(settings, modelled, len(plan.training)) | plan.ensembles
    return plan


def _split(run: Run, plan: Plan, found: Survey) -> None:
    rate, repeats, affordable = run.settings.false_alarm_rate, found.repeats, None
    if plan.input.tiling:
        affordable = partial(
            plan.within, scale=plan.scales[-1], patches=plan.budget.validation_patches
        )
    elif found.unreadable and len(found.groups) < fewest_items(rate):
        raise NadsError(
            f"Only {len(found.groups)} distinct items can be read, and {fewest_items(rate)} are "
            f"needed. {len(found.unreadable):,} cannot. {commonest_cause(found.unreadable)}"
        )
    training, validation, calibration = split(found.groups, rate, run.seed("split"), affordable)
    if plan.defects and not validation:
        raise NadsError(
            f"Known defects guide the search, which needs {MIN_GROUPS_TO_SEARCH} good photos of "
            f"different parts, and there are {len(set(map(plan.group, training)))}. Add good "
            "photos, or leave out `defects` and check the detector with `nads evaluate`."
        )
    plan.training, plan.validation = training, _with_few_copies(validation, repeats)
    plan.calibration = repeats.weighted(calibration)
    plan.seen, plan.calibration_keys = (
        repeats.keys(training + validation),
        repeats.keys(calibration),
    )
    if plan.input.tiling:
        items = plan.references(plan.scales[:1])
        plan.overlapped = found.overlapped(items)
    if plan.input.tiling and (plan.overlapped or not validation):  # no others to judge a photo by
        plan.ensembles[PHOTO].choices["context"].remove("template")
    if plan.overlapped:  # any other density has seen a photo in part, which flatters it
        choices = plan.ensembles[PHOTO].choices
        forgetful = [name for name in choices["density"] if find_density(name).can_forget]
        choices["density"] = forgetful or choices["density"]


def _trusted(settings: Settings, source: Source, found: Survey) -> set[int]:
    items = list(found.summaries) if settings.trust else []
    names = source.subset(items).names
    for pattern in settings.trust:
        if not matching(names, [pattern]).any():
            log.warning(f"Nothing matches --trust {pattern}.")
    return {item for item, own in zip(items, matching(names, settings.trust), strict=True) if own}


def _with_few_copies(items: list[int], repeats: Repeats) -> list[int]:
    """Enough for a common item to be typical, and too few to set the scale of the scores."""
    counts: Counter[bytes] = Counter()
    kept = []
    for item in items:
        counts[repeats.contents[item]] += 1
        if counts[repeats.contents[item]] <= MIN_VALIDATION:
            kept.append(item)
    return kept
