"""Runs a comparison as NNI trials: one for each method and seed, and a last one for the table."""

from pathlib import Path
from typing import Any

from ..comparison.grid import Comparison
from .tuner import StagingTuner

TABLE = "table"


def failure_file(folder: Path, task: str) -> Path:
    return folder / ".errors" / f"{task}.txt"


class CompareTuner(StagingTuner):
    """`classArgs` are the settings, with `methods`, `seeds`, `variants` and `auxiliary`.

    The trial's command is `python -m nni_nads.experiment.compare_trial`.
    """

    def start(self, base: Path) -> None:
        self.comparison = Comparison.parse({"out": "runs/compare"} | self.arguments, base)
        self.locks.enter_context(self.comparison.claimed())
        self.open = [e for e in self.comparison.entries if not self.comparison.is_done(e)]

    def ready(self, succeeded: set[str]) -> list[str]:
        if left := [entry for entry in self.open if str(entry) not in succeeded]:
            return [str(entry) for entry in left if self.comparison.parent(entry) not in left]
        return [] if TABLE in succeeded else [TABLE]

    def parameters(self, task: str) -> dict[str, Any]:
        return {"folder": str(self.comparison.folder), "peers": self.manager.trials_sharing_cores}

    def failure(self, task: str) -> Path:
        return failure_file(self.comparison.folder, task)

    def final_message(self) -> str:
        return f"The table is in {self.comparison.folder / 'results.md'}."
