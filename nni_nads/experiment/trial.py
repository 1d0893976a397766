"""`python -m nni_nads.experiment.trial`: run the stage that `NadsTuner` names."""

from ..common.imports import lasting_imports

with lasting_imports():
    import nni

    from ..flow.fast.build import build_ahead
    from ..run.folder import SEARCH, Run
    from . import reporting


def main() -> None:
    parameters = reporting.start_trial("NadsTuner", "nads fit")
    run, stage = Run.open(parameters["run"]), parameters["task"]
    with reporting.recording_failure(run.failure(stage)):
        if run.settings.objective == "likelihood":  # so flows are certain
            build_ahead()
        with lasting_imports():
            from ..pipeline.stages import run_stage
            from .architectures import write_architectures

        reporting.share_cores(parameters["peers"])
        reporting.link_tensorboard(run.tensorboard)
        figures = run_stage(run, stage, reporting.report_progress)
        if stage == SEARCH:
            write_architectures(run)
        if "default" in figures:
            nni.report_final_result(reporting.ranked(figures))


if __name__ == "__main__":
    main()
