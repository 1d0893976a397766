"""Making a run's plan, or reading it and checking that it still holds."""

import logging
from itertools import compress
from pathlib import Path

from ..common import hardware
from ..common.files import locked, named_if_damaged, read_json, read_versioned, write_json
from ..common.progress import Watcher
from ..data.masks import packed_region
from ..data.reading import Reading
from ..data.source import Source
from ..errors import NadsError
from ..extractors import fitted_extractors
from ..flow.operations import extended
from ..inspection.plan import PhotoPlan
from ..inspection.suspects import listed
from ..migrations import runs
from ..run.folder import FORMAT, Run
from ..run.plan import fingerprint
from ..run.survey import known_defects
from ..scores import planned_scores
from .items import ItemPlan, plan_items
from .photo_plan import plan_photos
from .recipe import choose_recipe

log = logging.getLogger(__name__)


def planned(run: Run, source: Source, watch: Watcher) -> ItemPlan | PhotoPlan:
    """Return the run's plan. What cannot work is refused here, as early as it can be known."""
    if run.plan_file.exists():
        plan = read_plan(run)
        _check_unchanged(run, plan, source.as_read(plan.input.reading))
    else:
        plan = _new_plan(run, source, watch)
    if not (run.cache.exists() or run.detector.exists()):
        normal = source.as_read(plan.input.reading).subset(plan.training)
        plan.input.extractors = fitted_extractors(plan.input.extractors, normal, plan.input.shape)
        write_json(run.plan_file, plan.model_dump())
    return plan


def read_plan(run: Run) -> ItemPlan | PhotoPlan:
    """Read the plan of a run that is to be worked in, which is first brought to today's format."""
    with locked(run.folder, "plan", wait=True), named_if_damaged(run.plan_file):
        read_versioned(run.plan_file, FORMAT)
        runs.upgrade(run.folder)
        record = read_json(run.plan_file)
        is_of_photos = record["recipe"]["name"] == "patches"
        return PhotoPlan.model_validate(record) if is_of_photos else ItemPlan.model_validate(record)


def _new_plan(run: Run, source: Source, watch: Watcher) -> ItemPlan | PhotoPlan:
    _check_can_start(run)
    source = source.as_read(_learned_reading(run, source))
    recipe, backbone = choose_recipe(run, source)
    log.info(f"Recipe: {recipe}.")
    if recipe.name == "likelihood":  # which is that of the rows as they are
        source = source.as_read(source.reading.model_copy(update={"knees": None}))
    if knees := source.reading.knees:
        skewed = compress(source.reading.columns or map(str, range(len(knees))), knees)
        log.info(f"These columns are skewed, and read on a log scale: {listed(list(skewed))}.")
    if recipe.name != "patches":
        return plan_items(run, source, recipe, backbone, watch)
    assert backbone is not None
    return plan_photos(run, source, recipe, backbone, watch)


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
    return reading.model_copy(update={"offsets": None, "knees": None}) if is_named else reading


def _check_can_start(run: Run) -> None:
    settings = run.settings
    if run.detector.exists() or (run.folder / "cache").exists():
        raise NadsError(
            f"{run.plan_file} is missing, so the work in {run.folder} may be of other data. "
            "Restore it, or choose another `out`."
        )
    if settings.devices > hardware.device_count():
        raise NadsError(
            f"The setting devices is {settings.devices}, and there are "
            f"{hardware.device_count()} to train on."
        )
    if settings.recall and run.defects is None:
        raise NadsError("`recall` is set by known bad items. Name those with `defects`.")
    planned_scores(settings, "photo")  # these two refuse an unknown name
    extended({}, settings.extra_operations)


def _check_unchanged(run: Run, plan: ItemPlan | PhotoPlan, source: Source) -> None:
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
