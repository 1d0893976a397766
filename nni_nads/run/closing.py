"""The summary that a finished run prints. It imports no torch, so that a tuner can print it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..common.files import read_json
from .folder import Run

_MAX_CELLS = 12
_COLUMNS = {  # headings, by the score and the metric
    ("default", "recall"): "recall (95% interval)",
    ("default", "auroc"): "AUROC of default",
    ("waic", "auroc"): "AUROC of waic",
    ("default", "pixel_auroc"): "pixel AUROC",
    ("default", "aupro"): "AUPRO",
    ("default", "mask_iou"): "mask IoU",
}

Row = Mapping[str, float]


def closing_words(run: Run) -> str:
    """Return the run's likelihoods, likeliest architecture, metrics and place, as text."""
    metrics, lines = read_json(run.metrics_file), []
    for name, view in metrics["views"].items():
        if "bits_per_dim" not in view:  # photos, whose members were told in plain words
            continue
        lines.append(
            f"Flows over {name}, on held-out items: {view['bits_per_dim']:.3f} bits per dimension "
            f"(lower is better), and a WAIC of {view['held_out_waic']:.3f} bits per dimension "
            "(higher is better)."
        )
        if (path := run.architecture(name)).exists():
            lines += [f"Their likeliest architecture, as in {path}:", *_by_cell(read_json(path))]
    where = f"The detector is in {run.detector}, its metrics in {run.metrics_file}."
    return "\n".join([*lines, *metrics_table(metrics["outliers"]), where])


def metrics_table(results: Mapping[str, Mapping[str, Row]]) -> Iterator[str]:
    """Yield the lines of a table with a row for each set of outliers."""
    if not (sets := list(results.values())):
        return
    columns = [
        (score, key) for score, key in _COLUMNS if any(key in rows.get(score, ()) for rows in sets)
    ]
    lines = [["outliers", *map(_COLUMNS.__getitem__, columns)]]
    lines += [
        [name, *(_cell(rows[s], key) for s, key in columns)] for name, rows in results.items()
    ]
    first, *widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        yield "   ".join([name.ljust(first), *map(str.rjust, cells, widths)])
    if ("default", "recall") in columns:
        yield f"False alarms at that threshold: {_cell(sets[0]['default'], 'false_alarms')}"
    yield "The score `default` gives the verdicts and the recall. `waic` is the paper's formula."


def _cell(row: Row, key: str) -> str:
    if f"{key}_low" in row:
        return f"{row[key]:.1%} ({row[f'{key}_low']:.0%} to {row[f'{key}_high']:.0%})"
    return f"{row[key]:.3f}" if key in row else ""


def _by_cell(architecture: Mapping[str, object]) -> list[str]:
    cells = defaultdict(list)
    for label, value in architecture.items():
        cells[label.partition("_edge")[0]].append(str(value))
    lines = [f"  {cell}: {', '.join(values)}" for cell, values in cells.items()]
    more = len(lines) - _MAX_CELLS
    return lines[:_MAX_CELLS] + [f"  and {more} more"] * (more > 0)
