"""Showing an experiment's progress on the terminal, in place of the manager's log."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from .manager import Manager, parameters_in

_ENDS = {"SUCCEEDED": "done", "FAILED": "failed", "EARLY_STOPPED": "stopped early"}
_FIGURES = {  # of which a trial shows the first that it reports
    "auroc_default": "AUROC {:.3f}",
    "held_out_bits_per_dim": "{:.3f} bits per dimension, held out",
    "bits_per_dim": "{:.3f} bits per dimension",
    "default": "metric {:.4g}",
}


@contextmanager
def showing_progress(manager: Manager, output: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that shows a bar for each running trial, and a line for each ended one.

    It also passes on what the tuner prints, which NNI appends to the file `output`.
    """
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[figure]}", markup=False),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    running: dict[str, progress.TaskID] = {}
    ended = {trial["trialJobId"] for trial in manager.trials() if "endTime" in trial}

    def refresh() -> None:
        printed = tuner.read()  # first, so that the last trial's line comes before the tuner's end
        trials, metrics = manager.trials(), manager.latest_metrics()
        for trial in trials:
            if (job := trial["trialJobId"]) in ended:
                continue
            metric = _as_dict(metrics.get(job))
            if "endTime" in trial:
                ended.add(job)
                if job in running:
                    bars.remove_task(running.pop(job))
                console.print(_last_line(trial, metric))
                continue
            if job not in running:
                running[job] = bars.add_task(_name(trial), total=None, figure="")
            share = metric.get("progress")
            bars.update(running[job], total=share and 1, completed=share, figure=_figure(metric))
        if printed:
            console.print(f"\n{printed.rstrip()}")
        bars.refresh()

    with output.open(encoding="utf-8", errors="replace") as tuner, bars:
        tuner.read()  # what earlier starts left
        yield refresh


def _name(trial: dict[str, Any]) -> str:
    parameters = parameters_in(trial) if trial["hyperParameters"] else {}
    is_staged = isinstance(parameters, dict) and {"task", "manager"} <= parameters.keys()
    return parameters["task"] if is_staged else f"trial {trial.get('sequenceId')}"


def _last_line(trial: dict[str, Any], metric: dict[str, Any]) -> str:
    seconds = (trial["endTime"] - trial["startTime"]) / 1000
    end = f"{_ENDS.get(trial['status'], 'cancelled')} after {seconds:.0f} s"
    return f"{_name(trial):<16} {end:<19} {_figure(metric)}".rstrip()


def _as_dict(reported: str | None) -> dict[str, Any]:
    """Return the numbers of a metric, which NNI has encoded as JSON twice."""
    metric = json.loads(json.loads(reported)) if reported else {}
    metric = metric if isinstance(metric, dict) else {"default": metric}
    return {key: value for key, value in metric.items() if isinstance(value, int | float)}


def _figure(metric: dict[str, float]) -> str:
    return next((form.format(metric[key]) for key, form in _FIGURES.items() if key in metric), "")
