"""`python -m nni_nads.experiment.trial`: run the stage that `NadsTuner` names."""

import nni

from ..imports import lasting_imports
from ..pipeline.run import Run
from .reporting import (
    link_tensorboard,
    recording_failure,
    report_progress,
    share_cores,
    start_trial,
)


def main() -> None:
    parameters = start_trial("NadsTuner", "nads fit")
    run, stage = Run.open(parameters["run"]), parameters["task"]
    with recording_failure(run.failure(stage)):
        with lasting_imports():
            from ..pipeline.stages import run_stage

        share_cores(parameters["peers"])
        link_tensorboard(run.tensorboard)
        if "default" in (figures := run_stage(run, stage, report_progress)):
            nni.report_final_result(figures)


if __name__ == "__main__":
    main()
