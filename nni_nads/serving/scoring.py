"""`nads score`: from its arguments to a CSV or JSON file. `ScoreTuner`'s trials run it too."""

import csv
import json
import math
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from ..common.files import atomic, is_stream, writing
from ..common.progress import Watcher, unwatched
from ..common.spreadsheets import as_text
from ..data.reader import open_data
from ..detection import conformal
from ..detection.fitted import FittedDetector
from ..detection.verdicts import Verdict, verdicts
from ..errors import NadsError
from ..inspection.masks import HeatMap
from .journal import Journal
from .marks import Marks, check_heat
from .outputs import check_file, check_folder
from .shards import Shard
from .tally import Tally

COLUMNS = ("item", "score", "p_value", "outlier")


class Request(NamedTuple):
    """The arguments of `nads score`."""

    run: Path
    data: str
    out: Path | None = None  # else standard output
    score: str = "default"
    false_alarm_rate: float | None = None
    false_discovery_rate: float | None = None
    masks: Path | None = None
    overlays: Path | None = None
    as_json: bool = False
    shard: Shard = Shard()

    def check(self) -> None:
        if self.false_discovery_rate is not None:
            conformal.items_needed(self.false_discovery_rate)
            if self.false_alarm_rate is not None:
                raise NadsError("Give --false-alarm-rate or --false-discovery-rate, not both.")
            if self.shard.total > 1:
                raise NadsError("A false discovery rate is of all items, so it takes no --shard.")
        check_folder(self.masks, self.data)
        check_folder(self.overlays, self.data)


def score(request: Request, watch: Watcher = unwatched, keep_journal: bool = False) -> Tally:
    """Score the data, write each verdict as soon as it is known, and return their counts.

    The memory does not grow with the number of items. With `keep_journal`, a repeated call reuses
    the verdicts even though this one finished.
    """
    request.check()
    source, out, discovery = open_data(request.data), request.out, request.false_discovery_rate
    check_file(out, request.run, [source])
    detector = FittedDetector.load(request.run)
    # Refuses rows where the detector takes images, or the reverse, before any output.
    source.as_read(detector.spec.input.reading).read([], detector.spec.input.typical_shape)
    threshold = detector.threshold(request.score, request.false_alarm_rate)
    check_heat(detector, request.masks, request.overlays)

    with_boxes = request.as_json and detector.has_heat
    marks = Marks(detector.as_shown(source), request.masks, request.overlays, with_boxes)
    judge = partial(
        verdicts, detector, source, watch, score=request.score, rate=request.false_alarm_rate
    )
    span, tally = request.shard.of(len(source)), Tally(detector, len(source))
    marks.prepare(span)

    def verdicts_on(span: range) -> Iterator[Verdict]:
        for verdict, heat, _ in judge(span=span):
            yield marks.add(verdict, heat) if discovery is None else verdict

    journal = None
    if out is not None and not is_stream(out):
        asked = ascii((request, detector.spec.model_dump()))
        journal = Journal(out, asked, source, marks if discovery is None else None)
    judged = journal.resumed(span, verdicts_on) if journal else verdicts_on(span)
    if discovery is not None:
        judged = _discoveries(judged, discovery, (heat for _, heat, _ in judge("marks")), marks)
    judged = tally.counting(judged)

    with _opened(out) as file:
        if request.as_json:
            limit = threshold if discovery is None else None
            _write_json(file, source.names, judged, tally, limit)
        else:
            _write_csv(file, source.names, judged, detector.scorer.kind_count > 1)
    if journal and not keep_journal:
        journal.path.unlink(missing_ok=True)
    return tally


def cells_of(verdict: Verdict) -> list[str]:
    """Return the verdict's CSV cells: those of `COLUMNS` after the item's name."""
    return [f"{verdict.score:.8g}", f"{verdict.p_value:.6g}", str(int(verdict.outlier))]


def fields_of(verdict: Verdict) -> dict[str, object]:
    """Return the verdict's fields as JSON values."""
    return {
        "score": verdict.score if math.isfinite(verdict.score) else None,
        "p_value": verdict.p_value,
        "outlier": verdict.outlier,
        "boxes": verdict.boxes,
        "kind": verdict.kind,
        "cause": verdict.cause,
        "error": verdict.error,
    }


def _discoveries(
    judged: Iterable[Verdict], rate: float, heats: Iterator[HeatMap | None], marks: Marks
) -> Iterator[Verdict]:
    """Yield the verdicts again, flagged at a false discovery rate.

    That depends on all items, so the verdicts wait on disk, and `marks` need a second pass over
    the items, which `heats` makes.
    """
    with tempfile.TemporaryFile("w+") as waiting:
        counts: Counter[float] = Counter()  # p-values take few distinct values
        for verdict in judged:
            counts[verdict.p_value] += 1
            print(json.dumps(verdict), file=waiting)
        p = np.repeat(list(counts), list(counts.values()))
        limit = p[conformal.discoveries(p, rate)].max(initial=-math.inf)
        waiting.seek(0)
        for line in waiting:
            verdict = Verdict(*json.loads(line))
            outlier = bool(verdict.p_value <= limit)
            heat = next(heats) if marks.are_wanted else None
            if marks.are_wanted or outlier != verdict.outlier:
                verdict = verdict.flagged(outlier, heat)
            yield marks.add(verdict, heat)


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    """Open the output. A stream gets each row at once, and a file appears only when whole."""
    if out is None:
        yield sys.stdout
    elif is_stream(out):
        with writing(out), out.open("a", 1, "utf-8", newline="") as stream:
            yield stream
    else:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=out.parent) as rows:
                yield rows
                rows.seek(0)
                with atomic(out) as draft, draft.open("a", encoding="utf-8", newline="") as file:
                    shutil.copyfileobj(rows, file)


def _write_csv(
    file: TextIO, names: Sequence[str], judged: Iterable[Verdict], has_kinds: bool
) -> None:
    writer = csv.writer(file)
    writer.writerow([*COLUMNS] + ["kind"] * has_kinds)
    for verdict in judged:
        text = as_text(names[verdict.place], prefix="./")  # ./name is still the same path
        printable = text.encode(errors="backslashreplace").decode()
        writer.writerow([printable, *cells_of(verdict)] + [verdict.kind] * has_kinds)


def _write_json(
    file: TextIO,
    names: Sequence[str],
    judged: Iterable[Verdict],
    tally: Tally,
    threshold: float | None,
) -> None:
    file.write('{"items": [')
    for row, verdict in enumerate(judged):
        item = {"item": names[verdict.place], **fields_of(verdict)}
        file.write(", " * bool(row) + json.dumps(item))
    rest = {"threshold": threshold, "flagged": tally.flagged, "drift": tally.drift._asdict()}
    file.write(f"], {json.dumps(rest).removeprefix('{')}\n")
