"""What a finished run says. It imports no torch, since a tuner says it too."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..files import read_json
from .run import Run

_MAX_CELLS = 12
_COLUMNS = {
    "recall": "recall (95% interval)",
    "auroc": "AUROC",
    "pixel_auroc": "pixel AUROC",
    "aupro": "AUPRO",
    "mask_iou": "mask IoU",
}


def closing_words(run: Run) -> str:
    metrics, lines = read_json(run.metrics_file), []
    for name, own in metrics["views"].items():
        if "bits_per_dim" not in own:  # photos, whose members were told in plain words
            continue
        lines.append(
            f"Flows over {name}, on held-out items: {own['bits_per_dim']:.3f} bits per dimension, "
            f"and a WAIC of {own['held_out_waic']:.3f}."
        )
        if (path := run.architecture(name)).exists():
            lines += [f"Their likeliest architecture, as in {path}:", *_by_cell(read_json(path))]
    where = f"The detector is in {run.detector}, its metrics in {run.metrics_file}."
    return "\n".join([*lines, *metrics_table(metrics["outliers"]), where])


def metrics_table(results: Mapping[str, Mapping[str, Mapping[str, float]]]) -> Iterator[str]:
    """Its lines, of the `default` score."""
    rows = {name: scores["default"] for name, scores in results.items()}
    columns = {k: text for k, text in _COLUMNS.items() if any(k in row for row in rows.values())}
    lines = [["outliers", *columns.values()]] if rows else []
    lines += [[name, *(_cell(row, key) for key in columns)] for name, row in rows.items()]
    first, *widths = [max(map(len, column)) for column in zip(*lines, strict=True)] or [0]
    for name, *cells in lines:
        yield "   ".join([name.ljust(first), *map(str.rjust, cells, widths)])
    if "recall" in columns:
        yield f"False alarms at that threshold: {_cell(next(iter(rows.values())), 'false_alarms')}"


def _cell(row: Mapping[str, float], key: str) -> str:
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
