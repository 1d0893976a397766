"""`python -m nni_nads.experiment.compare_trial`: run the task that `CompareTuner` names."""

from pathlib import Path

import nni

from ..comparison.grid import Comparison
from ..imports import lasting_imports
from .compare_tuner import TABLE, failure_file
from .reporting import (
    link_tensorboard,
    recording_failure,
    report_progress,
    share_cores,
    start_trial,
)


def main() -> None:
    parameters = start_trial("CompareTuner", "nads compare")
    folder, task = Path(parameters["folder"]), parameters["task"]
    with recording_failure(failure_file(folder, task)):
        comparison = Comparison.open(folder)
        link_tensorboard(folder)  # every run, so that their curves overlay
        if task == TABLE:
            from ..comparison.table import tabulate

            print(tabulate(comparison))
            return
        with lasting_imports():
            from ..comparison.entries import run_entry
            from ..pipeline.measure import mean_aurocs

        share_cores(parameters["peers"])
        entry = next(entry for entry in comparison.entries if str(entry) == task)
        metrics = run_entry(comparison, entry, report_progress)
        nni.report_final_result(mean_aurocs(metrics)["default"])


if __name__ == "__main__":
    main()
