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
def progress_bars() -> Iterator[Watcher]:
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=console,
        redirect_stdout=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def watch(event: Progress) -> None:
        if event.task not in tasks:
            tasks[event.task] = bars.add_task(event.task, total=event.total, note="")
        note = f"{event.figures['default']:.3f} bits/dim" if event.figures else ""
        bars.update(tasks[event.task], completed=event.done, note=note)

    with bars:
        yield watch


def print_metrics(results: dict[str, dict[str, dict[str, float]]]) -> None:
    for name, scores in results.items():
        print(f"{name}\n  {'score':<14}{'AUROC':>8}{'AUPR':>8}{'FPR95':>8}")
        for score, row in scores.items():
            print(f"  {score:<14}" + "".join(f"{value:8.4f}" for value in row.values()))
