"""Running stages: the one entry that `nnictl`, `nads fit` and `Detector.fit` share."""

from functools import partial
from typing import Any

import torch

from .. import hardware
from ..data.layouts import open_normal
from ..data.reader import open_data
from ..data.source import Source
from ..detection.fitted import FittedDetector
from ..detection.storage import SPEC_FILE, load, lock
from ..files import locked, read_json, write_json
from ..progress import Watcher, unwatched
from .assemble import assemble
from .cache import FeatureCache
from .job import Result, once
from .limits import named_if_out_of_memory
from .measure import headline, measure
from .members import train_member
from .prepare import open_cache, prepare
from .run import ASSEMBLE, SEARCH, Run
from .search import screening, search


@hardware.full_float32()
def fit(run: Run, source: Source | None = None, watch: Watcher = unwatched) -> dict[str, Any]:
    """Run, in turn, whatever stages are not done. Returns the run's metrics."""
    source = open_sources(run, source)
    with run.claimed(), named_if_out_of_memory(), torch.random.fork_rng(devices=[]):
        cache = prepare(run, source, watch)
        for stage in (SEARCH, *run.members):
            _train(cache, stage, watch)
        return _finish(cache, source, watch)


@hardware.full_float32()
def run_stage(run: Run, stage: str, watch: Watcher = unwatched) -> dict[str, float]:
    """Run one stage in a folder that the caller has claimed. Returns its main figures."""
    with named_if_out_of_memory(), torch.random.fork_rng(devices=[]):
        # A member reads only the cache, so it need not look at the data again.
        if stage in run.members and (cache := open_cache(run)).is_filled:
            return _train(cache, stage, watch)
        cache = prepare(run, source := open_sources(run), watch)
        return (
            headline(_finish(cache, source, watch))
            if stage == ASSEMBLE
            else _train(cache, stage, watch)
        )


def open_sources(run: Run, source: Source | None = None) -> Source:
    """The normal data. The sets to evaluate on are opened too, so that a bad one fails early."""
    settings = run.settings
    source = open_normal(settings.data, settings.exclude) if source is None else source
    for name in filter(None, [settings.inliers, *settings.outliers]):
        open_data(name).read([], source.shape)
    return source


def _train(cache: FeatureCache, stage: str, watch: Watcher) -> dict[str, float]:
    """The search, or one member, of every ensemble. Gives the first ensemble's figures."""
    run = cache.run
    with locked(run.folder, stage, wait=True):  # a trial on a host that was cut off may hold it
        if not run.is_done(stage):
            first, *_ = _results(cache, stage, watch)
            if stage == SEARCH:
                screening(cache, watch)
            write_json(run.summary(stage), {k: v for k, v in first.items() if isinstance(v, float)})
        return read_json(run.summary(stage))


def _results(cache: FeatureCache, stage: str, watch: Watcher) -> list[Result]:
    work = partial(search, cache) if stage == SEARCH else partial(train_member, cache, stage)
    return [
        once(cache.run, stage, name, partial(work, name, watch)) for name in cache.plan.ensembles
    ]


def _finish(cache: FeatureCache, source: Source, watch: Watcher) -> dict[str, Any]:
    run, source = cache.run, source.as_read(cache.plan.input.reading)
    with locked(run.folder, ASSEMBLE, wait=True):
        if not (run.detector / SPEC_FILE).exists():
            for stage in run.members:  # whose files may have been deleted since
                _results(cache, stage, watch)
            assemble(cache, source, watch).save_in_run(run.folder)
            run.metrics_file.unlink(missing_ok=True)
        with lock(run.detector):  # `nads calibrate` adds to the cache under it
            cache.shrink(load(run.detector).spec.wanted)  # a damaged one is no finished run
        if not run.is_measured():
            detector = FittedDetector.load(run.detector)
            write_json(run.metrics_file, measure(run, cache.plan, detector, source, watch))
        return read_json(run.metrics_file)
