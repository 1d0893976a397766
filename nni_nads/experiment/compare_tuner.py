"""Runs a comparison as NNI trials: one for each method and seed, and a last one for the table."""

from pathlib import Path
from typing import Any

from ..comparison.closing import closing_words
from ..comparison.grid import Comparison
from .tuner import StagingTuner

TABLE = "table"


def failure_file(folder: Path, task: str) -> Path:
    return folder / ".errors" / f"{task}.txt"


class CompareTuner(StagingTuner):
    """An NNI tuner that compares methods, with one trial for each method and seed.

    A last trial writes the verdicts, as `nads compare` does. NNI constructs the tuner from the
    config's `classArgs`, and relative paths in those start at `trialCodeDirectory`.

    Args:
        data: The normal items that every method is fitted on.
        inliers: Normal items to evaluate on, unless `data` is laid out as MVTec AD or VisA.
        outliers: One or more sets of outliers to evaluate on, with `inliers`.
        out: The folder for the runs and the table, by default "runs/compare".
        methods: The names of the methods. Differences are taken from the first.
        seeds: The number of seeds for each method, by default 3.
        variants: Settings that differ for one method, by its name. A new name is a new method.
        auxiliary: The outliers that the classifier baselines may learn from.
        **settings: Any other key of docs/settings.md but `strategy`, for all methods.

    Example:
        Give this as the `tuner` of an NNI config, whose `trial_command` is
        `python -m nni_nads.experiment.compare_trial`.

        >>> from nni.experiment import CustomAlgorithmConfig
        >>> sets = {"data": "digits:train@0", "inliers": "digits:test@0", "outliers": "digits@1"}
        >>> tuner = CustomAlgorithmConfig(
        ...     class_name="nni_nads.CompareTuner",
        ...     code_directory=".",
        ...     class_args=sets | {"out": "runs/compare", "methods": ["nads", "darts"], "seeds": 2},
        ... )
        >>> [str(entry) for entry in Comparison.parse(tuner.class_args, Path.cwd()).entries]
        ['nads/seed-0', 'darts/seed-0', 'nads/seed-1', 'darts/seed-1']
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
        return closing_words(self.comparison.folder)
