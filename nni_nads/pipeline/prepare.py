"""Before any stage: choose the objective, make the plan, and fill the cache."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from .. import hardware, presets
from ..data.masks import packed_region
from ..data.reading import Reading
from ..data.repeats import Repeats, digests
from ..data.source import Source
from ..detection.spaces import find_space
from ..detection.storage import SPEC_FILE
from ..errors import NadsError
from ..files import write_json
from ..flow import Flow
from ..progress import Watcher
from ..scores import planned_scores
from ..settings import Settings
from ..views import View
from .cache import fill_cache
from .forecast import forecast
from .inputs import plan_input
from .inspection.filling import fill_features
from .inspection.planning import plan_inspection
from .memory import check_memory, shallow
from .objective import backbone_for_defects, searches_whole_items
from .plan import Plan, fingerprint
from .run import Run
from .splits import MIN_VALIDATION, fewest_items, held_out_sizes, split
from .survey import commonest_cause, known_defects, sampled, surveyed

log = logging.getLogger(__name__)

_VIEW_OF_FORM = {"image": "--features none", "map": "--views map", "vector": "--views vector"}


def prepare(run: Run, source: Source, watch: Watcher) -> Plan:
    """Make the plan and the cache, or check that the data is still what they were made from."""
    if run.plan_file.exists():
        plan = Plan.read(run.plan_file)
        _check_unchanged(run, plan, source.as_read(plan.input.reading))
    else:
        plan = _new_plan(run, source.as_read(_learned_reading(run, source)), watch)
        write_json(run.plan_file, plan.model_dump())
    if not (run.detector / SPEC_FILE).exists():
        fill = fill_features if plan.inspection else fill_cache
        fill(run, plan, source.as_read(plan.input.reading), watch)
    return plan


def _learned_reading(run: Run, source: Source) -> Reading:
    reading = source.learn_reading()
    if levels := reading.levels:
        log.info(f"Pixel values from {levels.low:.6g} to {levels.high:.6g} become black to white.")
    if run.settings.region:
        if len(source.shape) == 1:
            raise NadsError("`region` applies to images, but the data is rows of numbers.")
        reading = reading.model_copy(update={"region": packed_region(Path(run.settings.region))})
    # A user's own view gets the rows as they are.
    return reading.model_copy(update={"offsets": None}) if run.settings.views else reading


def _new_plan(run: Run, source: Source, watch: Watcher) -> Plan:
    if run.detector.exists() or (run.folder / "cache").exists():
        raise NadsError(
            f"{run.plan_file} is missing, so the work in {run.folder} may be of other data. "
            "Restore it, or choose another `out`."
        )
    if run.settings.devices > hardware.device_count():
        raise NadsError(
            f"The setting devices is {run.settings.devices}, and there are "
            f"{hardware.device_count()} to train on."
        )
    if backbone := backbone_for_defects(run, source):
        return plan_inspection(run, source, backbone, watch)
    plan = plan_views(run, source, watch)
    forecast(run, plan)
    return plan


def plan_views(run: Run, source: Source, watch: Watcher) -> Plan:
    settings, is_whole = run.settings, searches_whole_items(run, source)
    if settings.strategy == "fixed":  # flows have no plain cell
        settings = settings.model_copy(update={"strategy": "uniform"})
    rate = settings.false_alarm_rate
    held_out_sizes(len(source), rate)  # too few: say so before any download
    spec = plan_input(settings, source)
    for name, view in spec.views.items():
        planned_scores(settings, view.form)  # refuses an unknown name
        _check_space(presets.for_view(settings, view, len(source)), name, view)

    chosen = sampled(run, source, spec.backbone is not None)
    contents = digests(source.subset(chosen), spec.shape)
    repeats, unreadable = surveyed(source, chosen, contents, watch)
    items, known = repeats.units, known_defects(run, source.reading)
    if unreadable and len(items) < fewest_items(rate):
        raise NadsError(
            f"Only {len(items)} distinct items can be read, and {fewest_items(rate)} are needed. "
            f"{len(unreadable):,} cannot. {commonest_cause(unreadable)}"
        )
    groups = [source.groups[i] for i in items] if settings.keep_folders else items
    training, validation, calibration = split(items, groups, rate, run.seed("split"))
    return Plan(
        fingerprint=fingerprint(source),
        input=spec,
        views={
            name: presets.for_view(settings, v, len(training)) for name, v in spec.views.items()
        },
        training=training,
        validation=_with_few_copies(validation, repeats),
        calibration=repeats.weighted(calibration),
        unreadable=unreadable,
        seen=repeats.keys(training + validation),
        calibration_keys=repeats.keys(calibration),
        whole=presets.filled(run.settings, presets.WHERE, space="defects") if is_whole else None,
        defects=fingerprint(known) if known else None,
    )


def _with_few_copies(items: list[int], repeats: Repeats) -> list[int]:
    """Enough for a common item to be typical, and too few to set the scale of the scores."""
    counts: Counter[bytes] = Counter()
    kept = []
    for item in items:
        counts[repeats.contents[item]] += 1
        if counts[repeats.contents[item]] <= MIN_VALIDATION:
            kept.append(item)
    return kept


def _check_unchanged(run: Run, plan: Plan, source: Source) -> None:
    changed = "The data has" if fingerprint(source) != plan.fingerprint else None
    known = known_defects(run, source.reading)
    if (known and fingerprint(known)) != plan.defects:
        changed = "The known defects have"
    region = run.settings.region and packed_region(Path(run.settings.region))
    if region != plan.input.reading.region:
        changed = "The region has"
    objective = "defects" if plan.inspection or plan.whole else "likelihood"
    if run.settings.objective not in ("auto", objective):
        changed = "The objective has"
    if changed:
        raise NadsError(
            f"{changed} changed since the run in {run.folder} was started. "
            "Restore it, or choose another `out`."
        )


def _check_space(settings: Settings, name: str, view: View) -> None:
    """A space that cannot model its view is refused before any work is kept."""
    kind: Any = find_space(settings.space)
    refusal = f"The space {settings.space!r} does not fit the view {name!r}"
    if view.form not in getattr(kind, "takes", Flow.takes):
        fitting = " or ".join(_VIEW_OF_FORM[form] for form in kind.takes)
        raise NadsError(
            f"{refusal}, since it takes no {view.form}. Leave `space` out, or model only what it "
            f"takes, with {fitting}."
        )
    try:
        check_memory(settings, view.shape)
        _, flow = shallow(settings, view.shape, settings.width)
        with torch.no_grad():
            flow(torch.full((2, *view.shape), 0.5))
    except NadsError:
        raise
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise NadsError(f"{refusal}, whose shape is {view.shape}: {error}") from error
