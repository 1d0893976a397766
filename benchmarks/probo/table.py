"""The Markdown table of one problem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binom

from .problem import Problem


def median_with_interval(values: Sequence[float]) -> str:
    """The interval runs between order statistics and covers the median at 95% or more."""
    ordered = np.sort(values)
    k = max(int(binom.ppf(0.025, len(ordered), 0.5)) - 1, 0)
    return f"{np.median(ordered):.3g} ({ordered[k]:.3g} to {ordered[-1 - k]:.3g})"


def table(problem: Problem, results: dict[str, list[dict[str, Any]]]) -> str:
    """The bar is the best peer's final median, or the Gaussian process's where no peer ran."""
    last, first = problem.evaluations, 3

    def curve_of(run: dict[str, Any]) -> list[float]:
        regrets = np.array(run["regrets"])
        return [problem.score(regrets[:n]) for n in range(first, len(regrets) + 1)]

    curves = {method: np.array([*map(curve_of, runs)]) for method, runs in results.items()}
    peers = [name for name in problem.peers if name != "Random"]
    rivals = [name for name in peers or ["ProBO GP"] if name in curves]
    bar = min((np.median(curves[name][:, -1]) for name in rivals), default=-np.inf)
    lines = [
        f"| method | after {last // 2} | after {last} | meets the bar at | calls of gen | CPU s |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for method, curve in curves.items():
        reached = np.flatnonzero(np.median(curve, axis=0) <= bar)
        calls = np.median([run["gen_calls"] for run in results[method]])
        cells = [
            method,
            median_with_interval(curve[:, last // 2 - first]),
            median_with_interval(curve[:, -1]),
            str(reached[0] + first) if len(reached) else "never",
            f"{calls / 1e6:.1f} M" if calls else "",
            f"{np.median([run['seconds'] for run in results[method]]):.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
