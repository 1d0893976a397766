"""The commands that use a fitted detector, such as `score`, `evaluate`, `report` and `export`."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.files import is_stream, write_bytes, write_text
from ..common.imports import lasting_imports
from ..common.signatures import signed_png
from ..errors import NadsError
from ..run.closing import metrics_table
from ..serving.outputs import check_file, check_new_folder
from ..serving.shards import Shard
from .options import (
    AsJson,
    Data,
    Inliers,
    Outliers,
    Rate,
    RunFolder,
    Score,
    load_detector,
)
from .terminal import console, progress_bars


def score(
    run: RunFolder,
    data: Data,
    score: Score = "default",
    out: Annotated[Path | None, Option(help="The file to write; else standard output.")] = None,
    false_alarm_rate: Rate = None,
    false_discovery_rate: Annotated[
        float | None, Option(help="Instead, the share of false alarms among the flagged items.")
    ] = None,
    masks: Annotated[Path | None, Option(help="A folder for each photo's NAME_mask.png.")] = None,
    overlays: Annotated[
        Path | None, Option(help="A folder for each photo with its heat and outlines.")
    ] = None,
    as_json: AsJson = False,
    shard: Annotated[
        str, Option(metavar="I/N", help="Score only the Ith of N pieces, counted from 1.")
    ] = "1/1",
    is_watching: Annotated[
        bool, Option("--watch", help="Keep running, and add a row for each new photo.")
    ] = False,
    poll: Annotated[
        bool, Option("--poll", help="Watch by listing the folder every second, as a share needs.")
    ] = False,
) -> None:
    """Write a CSV with a row for each item: item, score, p_value, outlier.

    With --out, the same command resumes after a kill.
    """
    piece = Shard.parse(shard)
    if poll and not is_watching:
        raise NadsError("--poll says how to watch a folder, so it needs --watch.")
    with lasting_imports():
        from ..common import hardware
        from ..serving import scoring

    hardware.keep_freed_memory()
    rates = (false_alarm_rate, false_discovery_rate)
    request = scoring.Request(run, data, out, score, *rates, masks, overlays, as_json, piece)
    if is_watching:
        from ..serving import watching

        tally = watching.watch(request, poll)
    else:
        with progress_bars(hidden=out is None and sys.stdout.isatty()) as watch:
            tally = scoring.score(request, watch)
    console.print(f"Flagged {tally.flagged} of {tally.items}, {tally.unreadable} as unreadable.")
    if causes := ", ".join(f"{n} {cause}" for cause, n in tally.causes.most_common()):
        console.print(f"Of the flagged: {causes}.")
    estimate = tally.detector.spec.estimate
    for note in filter(None, [tally.drift.advice, estimate and estimate.note]):
        console.print(note, style="yellow")


def serve(
    run: RunFolder,
    host: Annotated[
        str, Option(help="The address to listen on. There is no login, so mind who can reach it.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A further DNS name that clients may use.")
    ] = None,
    max_megabytes: Annotated[int, Option(min=1, help="A larger request is refused.")] = 50,
    score: Score = "default",
    false_alarm_rate: Rate = None,
) -> None:
    """Answer over HTTP: POST a photo to /score for its verdict, or GET /health."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise NadsError('Serving needs the extra `serve`: pip install "nni-nads[serve]".')
    if not host.strip():  # as from a variable that is not set; it would mean every interface
        raise NadsError("--host is empty. Name an address, such as 127.0.0.1.")
    with lasting_imports():
        from ..common import hardware
        from ..serving import server
        from ..serving.station import Station

    hardware.keep_freed_memory()
    station = Station(run, score, false_alarm_rate, with_boxes=True)
    server.serve(station, host, port, max_megabytes * 10**6, allow_host or ())


def evaluate(
    run: RunFolder,
    root: Annotated[str | None, Argument(help="A folder in the layout of MVTec or VisA.")] = None,
    inliers: Annotated[str | None, Option(help="Unseen normal data, instead of ROOT.")] = None,
    outliers: Annotated[list[str] | None, Option(help="One or more sets of outliers.")] = None,
    false_alarm_rate: Rate = None,
    as_json: AsJson = False,
    page: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write an acceptance page, to print.")
    ] = None,
) -> None:
    """Measure recall and false alarms at the detector's threshold, and how well it ranks."""
    from ..data.layouts import KnownItems, recognised
    from ..detection.record import record_of

    if inliers and outliers and not root:
        known = KnownItems.of(inliers, outliers)
    elif inliers or outliers or not root:
        raise NadsError("Give a folder ROOT, or else both --inliers and --outliers.")
    elif (layout := recognised(root)) and layout.known:
        console.print(str(layout))
        known = layout.known
    else:
        raise NadsError(
            f"{root} lacks train/good, test/good and test/<defect>, and is not laid out as VisA "
            "either. Name the photos with --inliers and --outliers."
        )
    if page:
        from ..report import acceptance

        acceptance.check_size(known)
        check_file(page, run, known.sources)
    detector = load_detector(run)
    detector.threshold(rate=false_alarm_rate)  # refuses too low a rate before the work
    with progress_bars() as watch:
        record = record_of(detector, known, watch, false_alarm_rate)
    if as_json:
        print(json.dumps(record.results))
    else:
        print(*metrics_table(record.results), sep="\n")
    if page:
        data = root or str(inliers)
        write_text(
            page, acceptance.render(detector, str(run), data, known, record, false_alarm_rate)
        )
        console.print(f"The acceptance page is in {page}.")


def report(
    run: RunFolder,
    data: Annotated[str | None, Argument(help="New data to give a verdict on.")] = None,
    inliers: Inliers = None,
    outliers: Outliers = None,
    out: Annotated[Path | None, Option(help="The HTML file; else RUN/report.html.")] = None,
    false_alarm_rate: Rate = None,
) -> None:
    """Write one HTML file with every item's verdict, and pictures of the most unusual ones."""
    from ..data.layouts import open_photos
    from ..report.page import render

    new = (data, open_photos(data).source) if data else None
    normal = (inliers, open_photos(inliers).source) if inliers else None
    known = {name: open_photos(name).source for name in outliers or ()}
    out = out or run / "report.html"
    check_file(out, run, [*known.values(), *(named[1] for named in (new, normal) if named)])
    with progress_bars() as watch:
        page = render(load_detector(run), str(run), new, normal, known, false_alarm_rate, watch)
    write_text(out, page)
    if not is_stream(out):
        print(f"The report is in {out}.")


def info(run: RunFolder, as_json: AsJson = False) -> None:
    """Say what a detector was fitted on, what it looks at and how it is calibrated."""
    from ..detection import storage
    from ..detection.summary import summary

    facts = summary(storage.load(storage.locate(run)).spec)
    if as_json:
        print(json.dumps(facts))
        return
    del facts["settings"]
    facts["shape"] = "x".join(map(str, facts["shape"]))
    facts["threshold"] = f"{facts['threshold']:.4g}"
    facts |= {key: ", ".join(facts[key] or ()) for key in ("scores", "columns")}
    if expected := facts["expected_rate"]:
        facts["expected_rate"] = "{:.1%} to {:.1%}".format(*expected)
    if recall := facts["recall"]:
        facts["recall"] = "{asked:.0%} by {defects} defects; expect {low:.0%}".format(**recall)
    facts["kinds"] = [f"{k}: {n} groups" for k, n in enumerate(facts["kinds"] or (), 1)]
    facts["updates"] = [
        "{date}: {normal} good, {defects} bad".format(**u) for u in facts["updates"]
    ]
    for name, value in facts.items():
        for k, line in enumerate(value if isinstance(value, list) else [value] if value else ()):
            print(f"{'' if k else name.replace('_', ' '):<19}{line}")


def sample(
    run: RunFolder,
    out: Annotated[Path, Option(help="The PNG file to write.")],
    count: Annotated[int, Option(min=1, max=1024)] = 64,
    temperature: Annotated[float, Option(min=0)] = 0.7,
    seed: int = 0,
) -> None:
    """Write a picture of images sampled from the detector's flows, if they model pixels."""
    from torchvision.utils import make_grid

    from ..figures.pictures import as_image, png

    check_file(out, run)
    grid = make_grid(load_detector(run).sample(count, temperature, seed))
    write_bytes(out, signed_png(png(as_image(grid))))


def export(
    run: RunFolder,
    out: Annotated[Path, Option(help="FILE.onnx.")],
    score: Score = "default",
) -> None:
    """Write one file that ONNX Runtime can serve without this package."""
    from ..serving.export import export

    check_file(out, run)
    print(export(load_detector(run), out, score))


def pack(
    run: RunFolder,
    out: Annotated[Path, Option(help="A new folder.")],
    with_gallery: Annotated[
        bool, Option("--with-gallery", help="Add the good photos that the report compares with.")
    ] = False,
) -> None:
    """Save the detector with its backbone, and with no picture, name or path of your data."""
    from ..detection import storage

    check_new_folder(out)
    storage.check_holds_no_other(out, (detector := load_detector(run)).spec)
    if not with_gallery:
        storage.check_nothing_private(out)
    detector.save(out, True, with_gallery)
    print(f"{out} holds all that scoring needs.")
