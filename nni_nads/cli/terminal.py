"""What the user sees: progress bars and messages on standard error, results on standard output."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from ..progress import Progress, Watcher

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(
            record.getMessage(), style="yellow" if record.levelno > logging.INFO else None
        )


def show_messages() -> None:
    logger = logging.getLogger("nni_nads")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_Handler()], False


@contextmanager
def progress_bars(hidden: bool = False) -> Iterator[Watcher]:
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        redirect_stdout=False,
        disable=hidden,
    )
    tasks: dict[str, progress.TaskID] = {}

    def watch(event: Progress) -> None:
        if event.task not in tasks:
            tasks[event.task] = bars.add_task(event.task, total=event.total)
        bars.update(tasks[event.task], completed=event.done)

    with bars:
        yield watch


def print_metrics(results: dict[str, dict[str, dict[str, float]]]) -> None:
    """One table, of the `default` score."""
    rows = {name: scores["default"] for name, scores in results.items()}
    columns = {"recall": "recall (95% interval)", "auroc": "AUROC"}
    columns |= {"pixel_auroc": "pixel AUROC", "aupro": "AUPRO", "mask_iou": "mask IoU"}
    columns = {k: text for k, text in columns.items() if any(k in row for row in rows.values())}

    def cell(row: dict[str, float], key: str) -> str:
        if f"{key}_low" in row:
            return f"{row[key]:.1%} ({row[f'{key}_low']:.0%} to {row[f'{key}_high']:.0%})"
        return f"{row[key]:.3f}" if key in row else ""

    lines = [["outliers", *columns.values()]] if rows else []
    lines += [[name, *(cell(row, key) for key in columns)] for name, row in rows.items()]
    first, *widths = [max(map(len, column)) for column in zip(*lines, strict=True)] or [0]
    for name, *cells in lines:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="   ")
    if "recall" in columns:
        print(f"False alarms at that threshold: {cell(next(iter(rows.values())), 'false_alarms')}")
