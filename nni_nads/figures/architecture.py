"""Plots of a learned distribution over architectures."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

Probabilities = Mapping[str, Mapping[Any, float]]  # label -> operation -> probability
Cell = dict[tuple[int, int], Mapping[Any, float]]  # edge -> operation -> probability

_LABEL = re.compile(r"level(\d+)(?:_step(\d+))?_edge(\d)(\d)")
_MAX_NAMED, _MAX_STEPS = 48, 4  # columns of the map, and rows of the cells
_NODES = {0: (0, 1), 1: (0, -1), 2: (2, 0), 3: (4, 0)}
_NODE_NAMES = {0: "in 0", 1: "in 1", 2: "node 2", 3: "node 3"}


def probability_map(probabilities: Probabilities) -> Figure:
    """Draw each operation's probability at each choice as a heat map, shallow choices first."""
    operations = list(dict.fromkeys(op for choice in probabilities.values() for op in choice))
    table = [[choice.get(op, np.nan) for choice in probabilities.values()] for op in operations]
    figure = Figure(figsize=(8, 2.4 + 0.22 * len(operations)))
    axes = figure.add_axes((0.16, 0.42, 0.71, 0.54))
    uniform = 1 / max(2, len(operations))  # drawn white, since most probabilities stay near it
    norm = TwoSlopeNorm(uniform, 0, max(2 * uniform, float(np.nanmax(table))))
    image = axes.imshow(table, "RdBu_r", norm, aspect="auto", interpolation="nearest")
    axes.set_yticks(range(len(operations)), [str(op) for op in operations])
    named = range(0, len(probabilities), -(-len(probabilities) // _MAX_NAMED))
    labels = list(probabilities)[:: named.step]
    axes.set_xticks(named, [label.replace("_", " ") for label in labels], rotation=90, size=7)
    figure.colorbar(
        image, figure.add_axes((0.89, 0.42, 0.015, 0.54)), label="probability (white: uniform)"
    )
    return figure


def cells_of(probabilities: Probabilities) -> dict[tuple[int, int], Cell]:
    """Group the choices into cells by (level, step). A deep flow gives only four steps a level."""
    cells: dict[tuple[int, int], Cell] = defaultdict(dict)
    for label, choice in probabilities.items():
        if match := _LABEL.fullmatch(label):
            level, step, source, target = map(int, match.groups("0"))
            cells[level, step][source, target] = choice
    shown = np.linspace(0, max((step for _, step in cells), default=0), _MAX_STEPS).round()
    return {(level, step): cell for (level, step), cell in cells.items() if step in shown}


def likeliest_cells(probabilities: Probabilities) -> Figure | None:
    """Draw the likeliest architecture's cells as graphs, or return None if the space has none."""
    if not (cells := cells_of(probabilities)):
        return None
    levels, steps = (len(set(numbers)) for numbers in zip(*cells, strict=True))
    figure = Figure(figsize=(4.6 * levels, 2.4 * steps), layout="constrained")
    panels = figure.subplots(steps, levels, squeeze=False).T.flat
    for axes, ((level, step), edges) in zip(panels, sorted(cells.items()), strict=False):
        axes.set(title=f"level {level}, step {step}", xlim=(-0.6, 4.7), ylim=(-1.5, 1.5))
        axes.set_axis_off()
        for (source, target), choice in edges.items():
            operation = max(choice, key=choice.__getitem__)
            colour = "0.75" if operation == "zero" else "C0"
            start, end = np.array(_NODES[source]), np.array(_NODES[target])
            arrow = {"arrowstyle": "-|>", "color": colour, "shrinkA": 16, "shrinkB": 22}
            axes.annotate("", end, start, arrowprops=arrow)
            label = f"{operation}\n{choice[operation]:.0%}"
            blank = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axes.text(
                *(0.55 * start + 0.45 * end), label, size=7, ha="center", va="center", bbox=blank
            )
        for node, (x, y) in _NODES.items():
            box = {"boxstyle": "round", "facecolor": "#e8eef7"}
            axes.text(x, y, _NODE_NAMES[node], ha="center", va="center", bbox=box)
    return figure
