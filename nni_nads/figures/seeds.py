"""A plot of what each method of a comparison scored with each seed."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from .plots import literal

BySeed = Mapping[int, float]


def by_seed(methods: Sequence[str], panels: Mapping[str, Mapping[str, BySeed]]) -> Figure:
    """Draw a panel for each axis label, with a row of points for each method, and their mean.

    A thin line joins the points of one seed, since methods are compared seed by seed.
    """
    panels = {label: values for label, values in panels.items() if values}
    size = (1.5 + 3.2 * len(panels), 1.5 + 0.4 * len(methods))
    figure, places = Figure(figsize=size, layout="constrained"), np.arange(len(methods))
    for number, (label, values) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), number + 1)
        seeds = sorted({seed for of_method in values.values() for seed in of_method})
        table = np.array([[values.get(m, {}).get(seed, np.nan) for seed in seeds] for m in methods])
        point, *_ = axes.plot(table, places, "o-", color="0.8", lw=0.8, ms=6, mfc="C0", mec="none")
        (mean,) = axes.plot(np.ma.masked_invalid(table).mean(1), places, "k|", ms=16, mew=2)
        axes.set(xlabel=label, ylim=(len(methods) - 0.5, -0.5))
        axes.set_yticks(places, ["" if number else literal(method) for method in methods])
        axes.locator_params("x", nbins=5)
        axes.ticklabel_format(axis="x", useOffset=False)
        if not number:
            names = ["a seed", "the mean"]
            figure.legend([point, mean], names, loc="outside upper right", ncols=2, frameon=False)
    return figure
