"""`nads`: parses, calls, prints. Each command imports only what it needs, to start quickly."""

import inspect
import json
import sys
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from .errors import NadsError
from .files import atomic, write_bytes, write_text
from .settings import Settings
from .terminal import console, progress_bars, show_messages

if TYPE_CHECKING:
    from .detection.calibrated import CalibratedEnsemble

app = typer.Typer(
    help="Learn what normal images are like, and say which new ones do not belong.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run folder or a saved detector.")]
Data = Annotated[str, Argument(help="A folder, an array or IDX file, or a set such as mnist:test.")]
Inliers = Annotated[str | None, Option(help="Normal data to evaluate on.")]
Outliers = Annotated[list[str] | None, Option(help="Outlier data to evaluate on; one or several.")]
Rate = Annotated[float | None, Option(help="The share of normal items to flag, such as 0.01.")]
Score = Annotated[str, Option(help="default, likelihood, waic, disagreement, typicality or local.")]


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a flag for every setting that it does not name itself."""
    *own, _ = inspect.signature(command).parameters.values()
    for name, field in Settings.model_fields.items():
        if name not in command.__annotations__:
            option = Option(help=field.description, rich_help_panel="Settings (docs/settings.md)")
            is_switch = field.annotation in (bool, bool | None)
            kind = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
            own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command


@app.command()
@_with_settings
def init(
    data: Data,
    config: Annotated[Path, Option(help="The YAML file to write.")] = Path("nads.yml"),
    out: Annotated[str, Option(help="The run folder.")] = "runs/nads",
    outliers: Outliers = None,
    **given: Any,
) -> None:
    """Write a YAML file that runs NADS on DATA under nnictl."""
    from .experiment.config import experiment_yaml

    if config.exists():
        raise NadsError(f"{config} exists already. Remove it, or name another with --config.")
    write_text(config, experiment_yaml(_settings(data=data, out=out, outliers=outliers, **given)))
    console.print(f"Now run: nnictl create --config {config} --foreground")


@app.command()
@_with_settings
def fit(
    data: Data,
    out: Annotated[str, Option(help="The run folder. The same command resumes it.")],
    outliers: Outliers = None,
    **given: Any,
) -> None:
    """Search, train and calibrate a detector on the normal items in DATA."""
    from .data.reader import open_data
    from .pipeline.run import Run

    run = Run(_settings(data=data, out=out, outliers=outliers, **given))
    source = open_data(data)  # bad data is refused before NNI's slow import
    from .pipeline import stages

    with progress_bars() as watch:
        metrics = stages.fit(run, source, watch)
    _print_metrics(metrics["outliers"])
    print(f"The detector is in {run.detector}, its metrics in {run.metrics_file}.")


@app.command()
def score(
    run: RunFolder,
    data: Data,
    score: Score = "default",
    out: Annotated[Path | None, Option(help="The CSV file; else standard output.")] = None,
    false_alarm_rate: Rate = None,
    false_discovery_rate: Annotated[
        float | None, Option(help="Instead, the share of false alarms among the flagged items.")
    ] = None,
) -> None:
    """Write a CSV with a row for each item: item, score, p_value, outlier."""
    from .data.reader import open_data
    from .detection.conformal import discoveries
    from .report.table import write_csv

    if false_alarm_rate is not None and false_discovery_rate is not None:
        raise NadsError("Give --false-alarm-rate or --false-discovery-rate, not both.")
    source, detector = open_data(data), _load(run)
    threshold = detector.threshold(score, false_alarm_rate)
    with progress_bars() as watch:
        scored = detector.score(source, watch)
    scores, p = scored.scores[score], detector.p_values(scored, score)
    flags = (
        scores > threshold if false_discovery_rate is None else discoveries(p, false_discovery_rate)
    )
    if out is None:
        write_csv(sys.stdout, source.names, scores, p, flags)
    else:
        with atomic(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            write_csv(file, source.names, scores, p, flags)
    console.print(f"Flagged {flags.sum()} of {len(flags)}, {len(scored.errors)} as unreadable.")


@app.command()
def evaluate(
    run: RunFolder,
    inliers: Annotated[str, Option(help="Normal data that training never saw.")],
    outliers: Annotated[list[str], Option(help="Outlier data; one or several.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure how well each score tells outliers from inliers."""
    from .data.reader import open_data
    from .evaluation import metrics

    sources, detector = {name: open_data(name) for name in (inliers, *outliers)}, _load(run)
    with progress_bars() as watch:
        scores = {
            name: detector.score(source, watch, f"score {Path(name).name}").readable()
            for name, source in sources.items()
        }
    results = metrics.evaluate(scores[inliers], {name: scores[name] for name in outliers})
    if as_json:
        print(json.dumps(results))
    else:
        _print_metrics(results)


@app.command()
def calibrate(run: RunFolder, data: Data, false_alarm_rate: Rate = None) -> None:
    """Take the p-values from new normal items, without retraining."""
    from .data.reader import open_data
    from .detection.storage import locate

    source, detector = open_data(data), _load(run)
    with progress_bars() as watch:
        detector.recalibrate(detector.score(source, watch), false_alarm_rate)
    detector.save(locate(run))
    print(f"Calibrated on {len(detector.calibration())} items.")


@app.command()
def report(
    run: RunFolder,
    data: Annotated[str | None, Argument(help="New data to give a verdict on.")] = None,
    inliers: Inliers = None,
    outliers: Outliers = None,
    out: Annotated[Path | None, Option(help="The HTML file; else RUN/report.html.")] = None,
) -> None:
    """Write one HTML file: the verdict, the most unusual items and why, and the evidence."""
    from .data.reader import open_data
    from .report.page import render

    new, normal = ((name, open_data(name)) if name else None for name in (data, inliers))
    known = {name: open_data(name) for name in outliers or ()}
    with progress_bars() as watch:
        page = render(_load(run), new, normal, known, watch)
    write_text(out := out or run / "report.html", page)
    print(f"The report is in {out}.")


@app.command()
def sample(
    run: RunFolder,
    out: Annotated[Path, Option(help="The PNG file to write.")],
    count: Annotated[int, Option(min=1, max=1024)] = 64,
    temperature: Annotated[float, Option(min=0)] = 0.7,
    seed: int = 0,
) -> None:
    """Draw images from the ensemble."""
    from torchvision.utils import make_grid

    from .report.pictures import as_image, png

    write_bytes(out, png(as_image(make_grid(_load(run).sample(count, temperature, seed)))))


@app.command()
@_with_settings
def compare(
    data: Annotated[list[str], Argument(help="The normal images, or else finished run folders.")],
    out: Annotated[Path, Option(help="The folder for the table. The same command resumes it.")],
    inliers: Inliers = None,
    outliers: Outliers = None,
    methods: Annotated[str | None, Option(help="Such as nads,darts,uniform,odin.")] = None,
    seeds: Annotated[int | None, Option(help="How many for each method; 3 by default.")] = None,
    auxiliary: Annotated[
        str | None, Option(help="Outliers for the baselines to learn from.")
    ] = None,
    **given: Any,
) -> None:
    """Run methods by seeds on the same data and budget, and write one table."""
    if len(data) > 1 or (Path(data[0]) / "run.json").is_file():
        from .comparison.table import write_table

        if any([inliers, outliers, methods, seeds, auxiliary, *given.values()]):
            raise NadsError("Finished runs are compared as they are, so only --out applies.")
        print(write_table([Path(word) for word in data], out))
        return
    from .comparison.grid import Comparison

    settings = _settings(data=data[0], out=out, inliers=inliers, outliers=outliers, **given)
    own = {"methods": methods, "seeds": seeds, "auxiliary": auxiliary}
    comparison = Comparison.parse(settings.given() | own, Path.cwd())
    from .comparison import entries

    with progress_bars() as watch:
        table = entries.compare(comparison, watch)
    print(table)


@app.command()
def figures(
    run: RunFolder,
    inliers: Inliers = None,
    outliers: Outliers = None,
    out: Annotated[Path | None, Option(help="The folder to write; else RUN/figures.")] = None,
) -> None:
    """Draw the paper's figures: cells, operations by depth, ensemble size, curves and samples."""
    from .comparison.figures import write_figures

    with progress_bars() as watch:
        written = write_figures(run, out or run / "figures", inliers, outliers or (), watch)
    print(*written, sep="\n")


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, Option(help="The .pt2 file to write.")],
    score: Score = "default",
) -> None:
    """Write a torch.export program, which serves the detector with torch alone."""
    from .detection import export

    detector = _load(run)
    export.export(detector, out, score)
    shape = ", ".join(map(str, detector.spec.input.shape))
    print(f"{out} maps a batch of shape (n, {shape}) to scores and p-values.")


def _load(run: Path) -> "CalibratedEnsemble":
    from .detection.calibrated import CalibratedEnsemble

    return CalibratedEnsemble.load(run)


def _settings(**given: Any) -> Settings:
    return Settings.parse(given).anchored(Path.cwd())


def _print_metrics(results: dict[str, dict[str, dict[str, float]]]) -> None:
    for name, scores in results.items():
        print(f"{name}\n  {'score':<14}{'AUROC':>8}{'AUPR':>8}{'FPR95':>8}")
        for score, row in scores.items():
            print(f"  {score:<14}" + "".join(f"{value:8.4f}" for value in row.values()))


def _repeat_outliers_flag(words: list[str]) -> list[str]:
    """`--outliers A B` as `--outliers A --outliers B`: Click has no option of many values."""
    result: list[str] = []
    for word in words:
        if result[-2:-1] == ["--outliers"] and not word.startswith("-"):
            result.append("--outliers")
        result.append(word)
    return result


def main(arguments: list[str] | None = None) -> None:
    show_messages()
    try:
        app(
            _repeat_outliers_flag(sys.argv[1:] if arguments is None else arguments),
            prog_name="nads",
        )
    except NadsError as error:
        console.print(f"Error: {error}", style="red")
        sys.exit(1)
