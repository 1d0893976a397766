"""One piece of training within a stage."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..files import read_json, write_json
from ..progress import Watcher
from ..settings import Settings
from ..training.batches import NormalExamples
from .run import Run


class Job(NamedTuple):
    run: Run
    stage: str
    name: str  # which its files and curves go by
    settings: Settings
    examples: NormalExamples
    validation: range
    watch: Watcher

    @property
    def checkpoint(self) -> Path:
        return self.run.checkpoint(self.stage, self.name)

    def seed(self, *purpose: object) -> int:
        return self.run.seed(self.stage, self.name, *purpose)


def once(run: Run, stage: str, name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result of `work`, which is done only if the run does not hold it yet."""
    if not run.result(stage, name).exists():
        write_json(run.result(stage, name), work())
    run.checkpoint(stage, name).unlink(missing_ok=True)
    return read_json(run.result(stage, name))
