"""Writing a comparison's results: verdicts, tables and a plot, and all figures as CSV and JSON."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ..common.files import write_bytes, write_json, write_text
from ..common.signatures import check_replaceable, signed_png
from ..common.spreadsheets import as_text
from ..data.layouts import ALL
from ..figures.pictures import png
from ..figures.seeds import by_seed
from ..run.folder import Run
from .closing import PLOT, TITLE
from .grid import Comparison
from .results import Measure, Result, summarise
from .verdict import questions, verdict

FORMAT = 1


class Column(NamedTuple):
    heading: str
    measure: Measure
    form: str
    is_difference: bool = False


_MODELS = [
    Column("WAIC, bits/dim", Measure("test_waic"), ".3f"),
    Column("parameters", Measure("parameters"), ",.0f"),
    Column("search, s", Measure("search_seconds"), ".1f"),
    Column("backbone's work", _WORK := Measure("backbone_work"), ".2f"),
]
# The headings for one set of outliers, by metric and score.
_OF_ITEMS = {("auroc", "default"): "AUROC of default", ("auroc", "waic"): "AUROC of waic"}
_OF_PHOTOS = {
    ("auroc", "default"): "AUROC",
    ("recall", "default"): "recall",
    ("false_alarms", "default"): "false alarms",
    ("pixel_auroc", "default"): "pixel AUROC",
}
# This package's defaults were chosen on these pairs of data and outliers, which may flatter NADS.
_DEVELOPMENT = re.compile(
    r"digits\b.*|fashion-mnist:train (mnist:\w+|.*notmnist.*)|cifar10:train@[012] .*", re.I
)


def tabulate(comparison: Comparison) -> str:
    """Write the table of the entries that are done, and return it as Markdown."""
    done = filter(comparison.is_done, comparison.entries)
    in_order = sorted(done, key=lambda entry: comparison.methods.index(entry.method))
    return write_table([comparison.run(entry).folder for entry in in_order], comparison.folder)


def write_table(folders: Sequence[Path], out: Path) -> str:
    """Write results.md, .png, .csv and .json for finished runs, and return the Markdown."""
    for suffix in ("json", "csv", "png", "md"):
        check_replaceable(out / f"results.{suffix}")
    runs = [Run.open(folder) for folder in folders]
    results = summarise(runs)
    rows = [_row(result) for result in results]
    with_values = [row | {"values": r.values} for row, r in zip(rows, results, strict=True)]
    write_json(out / "results.json", {"format": FORMAT, "results": with_values})
    write_text(out / "results.csv", _csv(rows))
    write_bytes(out / "results.png", signed_png(png(_plot(results))))
    write_text(out / "results.md", markdown := _markdown(results, runs[0].settings.data or ""))
    return markdown


def _row(result: Result) -> dict[str, Any]:
    difference, margin = result.difference or (None, None)
    return {
        "method": result.method,
        "measure": result.measure.name,
        "outliers": result.measure.outliers,
        "score": result.measure.score,
        "seeds": len(result.values),
        **result.estimate._asdict(),
        "difference": difference,
        "difference_margin": margin,
    }


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        return as_text(value) if isinstance(value, str) else value

    writer = csv.writer(content := io.StringIO())
    writer.writerows([rows[0].keys(), *(map(cell, row.values()) for row in rows)])
    return content.getvalue()


def _plot(results: Sequence[Result]) -> Figure:
    panels = {}
    for question in questions(results):
        label = f"{question.unit} ({'higher' if question.sign > 0 else 'lower'} is better)"
        panels[label] = {r.method: r.values for r in results if r.measure == question.measure}
    return by_seed(list(dict.fromkeys(result.method for result in results)), panels)


def _markdown(results: Sequence[Result], data: str) -> str:
    """Return the verdicts with their table and plot, and then the tables of details."""
    first, columns = _escaped(results[0].method), []
    for _, measure, unit, _, form in questions(results):
        columns += [Column(unit, measure, form), Column(f"less {first}", measure, form, True)]
    parts = [
        TITLE,
        *(_escaped(verdict(question, results)) for question in questions(results)),
        _table(results, columns),
        f"{_seeds(results)} Fewer bits per dimension and a higher AUROC are better.",
        PLOT,
    ]
    measures = dict.fromkeys(result.measure for result in results)
    sets = list(dict.fromkeys(measure.outliers for measure in measures if measure.outliers))
    headings = _OF_PHOTOS if _WORK in measures else _OF_ITEMS
    for outliers in [ALL] if ALL in sets else sets:
        mark = " (development pair)" if _DEVELOPMENT.fullmatch(f"{data} {outliers}") else ""
        columns = [Column(h, Measure(m, outliers, s), ".4f") for (m, s), h in headings.items()]
        parts += [f"## Outliers: {_escaped(outliers)}{mark}", _table(results, columns)]
    if sets and any(len(result.values) == 1 for result in results):
        parts.append("With one seed, an AUROC's interval is over the test items alone.")
    parts += ["## The models", _table(results, _MODELS)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _seeds(results: Sequence[Result]) -> str:
    counts = {result.method: len(result.values) for result in results}
    if (most := max(counts.values())) == 1:
        return "One seed."
    fewer = "".join(f"; {_escaped(m)} has {count}" for m, count in counts.items() if count < most)
    return f"Means over {most} seeds, with 95% intervals{fewer}."


def _table(results: Sequence[Result], columns: Sequence[Column]) -> str:
    """Return a row for each method, without empty columns, and aligned so that it reads as text."""
    methods = list(dict.fromkeys(result.method for result in results))
    found = {(result.method, result.measure): result for result in results}
    cells = [[c.heading, *(_cell(found.get((m, c.measure)), c) for m in methods)] for c in columns]
    names = ["method", *map(_escaped, methods)]
    width = max(map(len, names))
    aligned = [[name.ljust(width) for name in (names[0], "-" * width, *names[1:])]]
    for heading, *values in cells:
        if any(values):
            width = max(map(len, [heading, *values]))
            aligned.append(
                [text.rjust(width) for text in (heading, ":".rjust(width, "-"), *values)]
            )
    lines = (f"| {' | '.join(line)} |" for line in zip(*aligned, strict=True))
    return "\n".join(lines) if aligned[1:] else ""


def _cell(result: Result | None, column: Column) -> str:
    estimate = result and (result.difference if column.is_difference else result.estimate)
    if estimate is None:
        return ""
    margin = "" if estimate.margin is None else f" ± {estimate.margin:{column.form}}"
    return f"{estimate.mean:{'+' * column.is_difference}{column.form}}{margin}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&$~]", r"\\\g<0>", " ".join(text.split()))
