"""`python -m nni_nads.experiment.compare_trial`: run the task that `CompareTuner` names."""

from pathlib import Path

from ..common.imports import lasting_imports

with lasting_imports():
    import nni

    from ..comparison.grid import Comparison
    from . import reporting
    from .compare_tuner import TABLE, failure_file


def main() -> None:
    parameters = reporting.start_trial("CompareTuner", "nads compare")
    folder, task = Path(parameters["folder"]), parameters["task"]
    with reporting.recording_failure(failure_file(folder, task)):
        comparison = Comparison.open(folder)
        reporting.link_tensorboard(folder)  # every run, so that their curves overlay
        if task == TABLE:
            from ..comparison.table import tabulate

            print(tabulate(comparison))
            return
        with lasting_imports():
            from ..comparison.entries import run_entry
            from ..pipeline.measure import mean_aurocs

        reporting.share_cores(parameters["peers"])
        entry = next(entry for entry in comparison.entries if str(entry) == task)
        # The stages' likelihoods go to TensorBoard alone: the web UI would rank them with AUROCs.
        aurocs = mean_aurocs(run_entry(comparison, entry))
        named = {f"auroc_{score}": value for score, value in aurocs.items()}
        nni.report_final_result({"default": aurocs["default"], **named})


if __name__ == "__main__":
    main()
