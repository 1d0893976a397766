"""The commands that use a detector."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import NadsError
from ..files import atomic, write_bytes, write_text
from .options import Data, Inliers, Outliers, Rate, RunFolder, Score, load_detector
from .terminal import console, print_metrics, progress_bars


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
    from ..data.reader import open_data
    from ..detection.conformal import discoveries
    from ..report.table import write_csv

    if false_alarm_rate is not None and false_discovery_rate is not None:
        raise NadsError("Give --false-alarm-rate or --false-discovery-rate, not both.")
    source, detector = open_data(data), load_detector(run)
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
    if detector.spec.estimate:
        console.print(detector.spec.estimate.note, style="yellow")


def evaluate(
    run: RunFolder,
    inliers: Annotated[str, Option(help="Normal data that training never saw.")],
    outliers: Annotated[list[str], Option(help="Outlier data; one or several.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure how well each score tells outliers from inliers."""
    from ..data.reader import open_data
    from ..evaluation import metrics

    sources, detector = {name: open_data(name) for name in (inliers, *outliers)}, load_detector(run)
    with progress_bars() as watch:
        scores = {
            name: detector.score(source, watch, f"score {Path(name).name}").readable()
            for name, source in sources.items()
        }
    results = metrics.evaluate(scores[inliers], {name: scores[name] for name in outliers})
    if as_json:
        print(json.dumps(results))
    else:
        print_metrics(results)


def report(
    run: RunFolder,
    data: Annotated[str | None, Argument(help="New data to give a verdict on.")] = None,
    inliers: Inliers = None,
    outliers: Outliers = None,
    out: Annotated[Path | None, Option(help="The HTML file; else RUN/report.html.")] = None,
) -> None:
    """Write one HTML file: the verdict, the most unusual items and why, and the evidence."""
    from ..data.reader import open_data
    from ..report.page import render

    new, normal = ((name, open_data(name)) if name else None for name in (data, inliers))
    known = {name: open_data(name) for name in outliers or ()}
    with progress_bars() as watch:
        page = render(load_detector(run), new, normal, known, watch)
    write_text(out := out or run / "report.html", page)
    print(f"The report is in {out}.")


def sample(
    run: RunFolder,
    out: Annotated[Path, Option(help="The PNG file to write.")],
    count: Annotated[int, Option(min=1, max=1024)] = 64,
    temperature: Annotated[float, Option(min=0)] = 0.7,
    seed: int = 0,
) -> None:
    """Draw images from the ensemble."""
    from torchvision.utils import make_grid

    from ..report.pictures import as_image, png

    write_bytes(out, png(as_image(make_grid(load_detector(run).sample(count, temperature, seed)))))


def export(
    run: RunFolder,
    out: Annotated[Path, Option(help="The .pt2 file to write.")],
    score: Score = "default",
) -> None:
    """Write a torch.export program, which serves the detector with torch alone."""
    from ..detection import export

    detector = load_detector(run)
    export.export(detector, out, score)
    shape = ", ".join(map(str, detector.reader.shape))
    print(f"{out} maps a batch of shape (n, {shape}) to scores and p-values.")
