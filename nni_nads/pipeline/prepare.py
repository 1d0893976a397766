"""Before any stage: make the plan, or check that it still holds, and fill the cache."""

import logging
import math
from pathlib import Path

from .. import hardware
from ..data.masks import packed_region
from ..data.reading import Reading
from ..data.source import Source
from ..detection.storage import SPEC_FILE, named_if_damaged
from ..errors import NadsError
from ..extractors import Extractor
from ..files import locked, write_json
from ..migrations import runs
from ..progress import Watcher
from .cache import FeatureCache
from .forecast import forecast
from .plan import Plan, fingerprint
from .planning import new_plan
from .row_cache import RowCache
from .run import Run
from .survey import known_defects
from .tile_cache import TileCache

log = logging.getLogger(__name__)

_MAX_FITTED_VALUES = 8_000_000  # of the items that an extractor learns from


def prepare(run: Run, source: Source, watch: Watcher) -> FeatureCache:
    if run.plan_file.exists():
        cache = open_cache(run)
        _check_unchanged(run, cache.plan, source.as_read(cache.plan.input.reading))
    else:
        _check_can_start(run)
        plan = new_plan(run, source.as_read(_learned_reading(run, source)), watch)
        forecast(run, plan)
        write_json(run.plan_file, plan.model_dump())
        cache = open_cache(run)
    cache.source = source = source.as_read(cache.plan.input.reading)
    with locked(run.folder, "cache", wait=True):  # members' trials may all find it deleted
        if not (run.detector / SPEC_FILE).exists() and not cache.is_filled:
            _fit_extractors(run, cache.plan, source)
            cache.fill(source, watch)
    return cache


def open_cache(run: Run) -> FeatureCache:
    """Of a run that is to be worked in, which is first brought to today's format."""
    with locked(run.folder, "plan", wait=True), named_if_damaged(run.plan_file):
        plan = Plan.read(run.plan_file)
        runs.upgrade(run.folder)
    return TileCache(run, plan) if plan.input.tiling else RowCache(run, plan)


def _learned_reading(run: Run, source: Source) -> Reading:
    reading = source.learn_reading()
    if levels := reading.levels:
        log.info(f"Pixel values from {levels.low:.6g} to {levels.high:.6g} become black to white.")
    if run.settings.region:
        if len(source.shape) == 1:
            raise NadsError("`region` applies to images, but the data is rows of numbers.")
        reading = reading.model_copy(update={"region": packed_region(Path(run.settings.region))})
    # A user's own extractor gets the rows as they are.
    is_named = run.settings.views or run.settings.extractors
    return reading.model_copy(update={"offsets": None}) if is_named else reading


def _fit_extractors(run: Run, plan: Plan, source: Source) -> None:
    spec = plan.input
    learners = {k: own for k, own in spec.extractors.items() if type(own).fit is not Extractor.fit}
    if learners:
        items = plan.training[: max(16, _MAX_FITTED_VALUES // math.prod(spec.shape))]
        normal = source.read(items, spec.shape).values
        spec.extractors |= {name: own.fit(normal) for name, own in learners.items()}
        write_json(run.plan_file, plan.model_dump())


def _check_can_start(run: Run) -> None:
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


def _check_unchanged(run: Run, plan: Plan, source: Source) -> None:
    changed = "The data has" if fingerprint(source) != plan.fingerprint else None
    known = known_defects(run, source.reading)
    if (known and fingerprint(known)) != plan.defects:
        changed = "The known defects have"
    region = run.settings.region and packed_region(Path(run.settings.region))
    if region != plan.input.reading.region:
        changed = "The region has"
    if run.settings.objective not in ("auto", plan.recipe.objective):
        changed = "The objective has"
    if changed:
        raise NadsError(
            f"{changed} changed since the run in {run.folder} was started. "
            "Restore it, or choose another `out`."
        )
