"""Before any stage: choose the objective, make the plan, and fill the cache."""

from typing import Any

import torch

from .. import presets
from ..data.reader import open_data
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
from .inspection.features import fill_features
from .inspection.planning import plan_inspection
from .objective import backbone_for_defects, searches_whole_items
from .plan import Plan, build_space, fingerprint
from .run import Run
from .splits import held_out_sizes, split
from .survey import digests, distinct_readable, sampled

_VIEW_OF_FORM = {"image": "--features none", "map": "--views map", "vector": "--views vector"}


def prepare(run: Run, source: Source, watch: Watcher) -> Plan:
    """Make the plan and the cache, or check that the data is still what they were made from."""
    if run.plan_file.exists():
        plan = Plan.read(run.plan_file)
        _check_unchanged(run, plan, source)
    elif backbone := backbone_for_defects(run, source):
        plan = plan_inspection(run, source, backbone, watch)
        write_json(run.plan_file, plan.model_dump())
    else:
        plan = plan_views(run, source, watch)
        forecast(run, plan)
        write_json(run.plan_file, plan.model_dump())
    if not plan.inspection:
        fill_cache(run, plan, source, watch)
    elif not (run.detector / SPEC_FILE).exists():
        fill_features(run, plan, source, watch)
    return plan


def plan_views(run: Run, source: Source, watch: Watcher) -> Plan:
    settings, is_whole = run.settings, searches_whole_items(run, source)
    if settings.strategy == "fixed":  # flows have no plain cell
        settings = settings.model_copy(update={"strategy": "uniform"})
    held_out_sizes(len(source), settings.false_alarm_rate)  # too few: say so before any download
    spec = plan_input(settings, source.shape)
    for name, view in spec.views.items():
        planned_scores(settings, view.form)  # refuses an unknown name
        _check_space(presets.for_view(settings, view, len(source)), name, view)

    chosen = sampled(run, source, spec.backbone is not None)
    contents = digests(source.subset(chosen), spec.shape)
    items, unreadable = distinct_readable(source, chosen, contents, watch)
    groups = [source.groups[i] for i in items] if settings.keep_folders else items
    parts = split(items, groups, settings.false_alarm_rate, run.seed("split"))
    views = {name: presets.for_view(settings, v, len(parts[0])) for name, v in spec.views.items()}
    return Plan(
        fingerprint=fingerprint(source),
        input=spec,
        views=views,
        training=parts[0],
        validation=parts[1],
        calibration=parts[2],
        unreadable=unreadable,
        whole=presets.filled(run.settings, presets.WHERE, space="defects") if is_whole else None,
        defects=_known_fingerprint(run),
    )


def _known_fingerprint(run: Run) -> str | None:
    return None if run.defects is None else fingerprint(open_data(run.defects))


def _check_unchanged(run: Run, plan: Plan, source: Source) -> None:
    changed = "The data has" if fingerprint(source) != plan.fingerprint else None
    if _known_fingerprint(run) != plan.defects:
        changed = "The known defects have"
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
        with torch.no_grad():
            build_space(settings, view.shape, depth=1).random()(torch.full((2, *view.shape), 0.5))
    except NadsError:
        raise
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise NadsError(f"{refusal}, whose shape is {view.shape}: {error}") from error
