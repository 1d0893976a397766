"""The commands that make a detector, or change one."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import NadsError
from ..files import write_text
from .options import Data, Outliers, Rate, RunFolder, load_detector, settings_from, with_settings
from .terminal import console, print_metrics, progress_bars


@with_settings
def init(
    data: Data,
    config: Annotated[Path, Option(help="The YAML file to write.")] = Path("nads.yml"),
    out: Annotated[str, Option(help="The run folder.")] = "runs/nads",
    outliers: Outliers = None,
    **given: Any,
) -> None:
    """Write a YAML file that runs NADS on DATA under nnictl."""
    from ..experiment.config import experiment_yaml

    if config.exists():
        raise NadsError(f"{config} exists already. Remove it, or name another with --config.")
    write_text(
        config, experiment_yaml(settings_from(data=data, out=out, outliers=outliers, **given))
    )
    console.print(f"Now run: nnictl create --config {config} --foreground")


@with_settings
def fit(
    data: Data,
    out: Annotated[str, Option(help="The run folder. The same command resumes it.")],
    outliers: Outliers = None,
    **given: Any,
) -> None:
    """Search, train and calibrate a detector on the normal items in DATA."""
    from ..data.reader import open_data
    from ..pipeline.run import Run

    run = Run(settings_from(data=data, out=out, outliers=outliers, **given))
    source = open_data(data)  # bad data is refused before NNI's slow import
    from ..pipeline import stages

    with progress_bars() as watch:
        metrics = stages.fit(run, source, watch)
    print_metrics(metrics["outliers"])
    print(f"The detector is in {run.detector}, its metrics in {run.metrics_file}.")


def calibrate(run: RunFolder, data: Data, false_alarm_rate: Rate = None) -> None:
    """Take the p-values from new normal items, without retraining."""
    from ..data.reader import open_data
    from ..detection.storage import locate

    source, detector = open_data(data), load_detector(run)
    with progress_bars() as watch:
        detector.recalibrate(detector.score(source, watch), false_alarm_rate)
    detector.save(locate(run))
    print(f"Calibrated on {len(detector.calibration())} items.")
