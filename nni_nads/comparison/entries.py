"""Running the entries of a comparison, for `nads compare` and for `CompareTuner`'s trials."""

import logging
import shutil
from pathlib import Path
from typing import Any

from ..common.files import draft_of, writing
from ..common.progress import Watcher, unwatched
from ..data.reader import open_data
from ..pipeline import stages
from ..pipeline.planning import read_plan
from ..run.folder import SEARCH, SHARED, Run, member_stage
from .classifier import CLASSIFIER, check_labels, fit_classifier
from .grid import Comparison, Entry
from .table import tabulate

log = logging.getLogger(__name__)


def compare(comparison: Comparison, watch: Watcher = unwatched) -> str:
    """Run each entry that is not done yet, and return the table of results as Markdown."""
    if any(comparison.method(name).is_classifier for name in comparison.methods):
        check_labels(open_data(comparison.settings["data"]))  # before hours of searches
    with comparison.claimed():
        for number, entry in enumerate(comparison.entries, 1):
            if not comparison.is_done(entry):
                log.info(f"{entry} ({number} of {len(comparison.entries)})")
                run_entry(comparison, entry, watch)
                if number % len(comparison.methods) == 0 and entry != comparison.entries[-1]:
                    tabulate(comparison)  # of the seeds so far
        return tabulate(comparison)


def run_entry(comparison: Comparison, entry: Entry, watch: Watcher = unwatched) -> dict[str, Any]:
    """Run one method with one seed, and return its metrics."""
    run = comparison.run(entry)
    if parent := comparison.parent(entry):
        _inherit(run, comparison.run(parent))
    if comparison.method(entry.method).is_classifier:
        return fit_classifier(run, entry.method, comparison.auxiliary, watch)
    return stages.fit(run, watch=watch)


def _inherit(run: Run, parent: Run) -> None:
    """Copy the parent's finished stages, which `run` would only train again with the same seeds."""
    read_plan(parent)  # which brings its files to the format that `run` reads
    with run.claimed():
        for stage in (SEARCH, SHARED, member_stage(0), CLASSIFIER):
            if (parent.folder / stage).exists() and not (run.folder / stage).exists():
                _copy(parent.folder / stage, run.folder / stage)


def _copy(source: Path, target: Path) -> None:
    with writing(target), draft_of(target) as draft:
        shutil.copytree(source, draft).rename(target)
