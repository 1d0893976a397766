"""`python -m nni_nads.experiment.trial`: run the stage that `NadsTuner` names."""

import logging
import sys

import nni

from ..imports import lasting_imports
from ..pipeline.run import Run
from .reporting import leaving_cause, link_tensorboard, own_parameters, report_progress, share_cores


def main() -> None:
    parameters = own_parameters()
    if not parameters:
        sys.exit("This is the trial command of NadsTuner. Without nnictl, use `nads fit`.")
    logging.basicConfig(format="%(message)s")
    run, stage = Run.open(parameters["run"]), parameters["task"]
    with leaving_cause(run.failure(stage)):
        with lasting_imports():
            from ..pipeline.stages import run_stage

        share_cores(parameters["peers"])
        link_tensorboard(run.tensorboard)
        if "default" in (figures := run_stage(run, stage, report_progress)):
            nni.report_final_result(figures)


if __name__ == "__main__":
    main()
