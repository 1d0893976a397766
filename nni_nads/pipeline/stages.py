"""Running stages: the one entry that `nnictl`, `nads fit` and `Detector.fit` share."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import hardware
from ..data.layouts import open_normal
from ..data.reader import open_data
from ..data.source import Source
from ..detection.calibration import float32_calibration
from ..detection.fitted import FittedDetector
from ..detection.spec import PHOTO, WHOLE
from ..detection.storage import SPEC_FILE, load, lock
from ..files import locked, read_json, write_json
from ..progress import Watcher, unwatched
from .assemble import assemble
from .inspection.assemble import assemble_inspection
from .inspection.features import FeatureCache
from .inspection.member import fit_member
from .inspection.search import search_where
from .job import once
from .measure import headline, measure
from .member import train_member_view
from .memory import named_if_out_of_memory
from .plan import Plan
from .prepare import prepare
from .run import ASSEMBLE, SEARCH, Run
from .search import search_view
from .whole import search_whole


@hardware.full_float32()
def fit(run: Run, source: Source | None = None, watch: Watcher = unwatched) -> dict[str, Any]:
    """Run, in turn, whatever stages are not done. Returns the run's metrics."""
    source = open_sources(run, source)
    with run.claimed(), named_if_out_of_memory():
        with torch.random.fork_rng(devices=[]):
            plan = prepare(run, source, watch)
        for stage in run.stages:
            _run_planned(run, plan, stage, source, watch)
    return read_json(run.metrics_file)


@hardware.full_float32()
def run_stage(run: Run, stage: str, watch: Watcher = unwatched) -> dict[str, float]:
    """Run one stage in a folder that the caller has claimed. Returns its main figures."""
    # A member reads only the cache, so it need not look at the data again.
    source = open_sources(run) if stage in (SEARCH, ASSEMBLE) else None
    with named_if_out_of_memory():
        plan = Plan.read(run.plan_file) if source is None else prepare(run, source, watch)
        # A trial on a host that was cut off may still be at this stage.
        return _run_planned(run, plan, stage, source, watch, wait=True)


def open_sources(run: Run, source: Source | None = None) -> Source:
    """The normal data. The sets to evaluate on are opened too, so that a bad one fails early."""
    settings = run.settings
    source = open_normal(settings.data, settings.exclude) if source is None else source
    for name in filter(None, [settings.inliers, *settings.outliers]):
        open_data(name).read([], source.shape)
    return source


def _run_planned(
    run: Run, plan: Plan, stage: str, source: Source | None, watch: Watcher, wait: bool = False
) -> dict[str, float]:
    with locked(run.folder, stage, wait), torch.random.fork_rng(devices=[]):
        if stage == ASSEMBLE:
            assert source is not None
            return headline(_assemble(run, plan, source.as_read(plan.input.reading), watch))
        if not run.is_done(stage):
            first, *_ = [once(run, stage, *job) for job in _jobs(run, plan, stage, watch).items()]
            figures = {name: value for name, value in first.items() if isinstance(value, float)}
            write_json(run.summary(stage), figures)
        return read_json(run.summary(stage))


def _jobs(
    run: Run, plan: Plan, stage: str, watch: Watcher
) -> dict[str, Callable[[], dict[str, Any]]]:
    if plan.inspection and stage == SEARCH:
        return {PHOTO: partial(search_where, run, plan, watch)}
    if plan.inspection:
        return {PHOTO: partial(fit_member, run, plan, stage, watch)}
    if stage == SEARCH:
        jobs = {view: partial(search_view, run, plan, view, watch) for view in plan.views}
        return {**jobs, **({WHOLE: partial(search_whole, run, plan, watch)} if plan.whole else {})}
    return {view: partial(train_member_view, run, plan, stage, view, watch) for view in plan.views}


def _assemble(run: Run, plan: Plan, source: Source, watch: Watcher) -> dict[str, Any]:
    if not (run.detector / SPEC_FILE).exists():
        build = assemble_inspection if plan.inspection else assemble
        detector = build(run, plan, source, watch)
        if plan.calibration:
            exact = float32_calibration(detector, source.subset(plan.calibration))
            detector.spec.float32_calibration = exact
        detector.save_in_run(run.folder)
        run.metrics_file.unlink(missing_ok=True)
    with lock(run.detector):  # `nads calibrate` adds to the cache under it
        spec, _ = load(run.detector)  # a damaged one must not pass for a finished run
        if spec.inspection:
            FeatureCache(run, plan).shrink(spec.inspection.wanted)
        else:
            shutil.rmtree(run.cache, ignore_errors=True)
    if not run.is_measured():
        detector = FittedDetector.load(run.detector)
        write_json(run.metrics_file, measure(run, plan, detector, source, watch))
    return read_json(run.metrics_file)
