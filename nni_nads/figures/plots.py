"""Plots of scores: histograms, ROC and precision-recall curves, and calibration."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import precision_recall_curve, roc_curve

from ..evaluation.metrics import Share, labelled, separation

MAX_LABEL = 28  # characters; a longer legend leaves the axes no room

Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]  # by label: inliers' and outliers' scores


def literal(text: str) -> str:
    """Shorten and escape a label, since matplotlib reads $...$ as maths and hides a leading _."""
    text = text.encode(errors="backslashreplace").decode()
    if len(text) > MAX_LABEL:
        text = "…" + text[1 - MAX_LABEL :]  # paths differ at their ends
    return " " + text.replace("$", r"\$")


def histograms(sets: Mapping[str, np.ndarray]) -> Figure:
    """Draw a histogram of each set of scores, on an axis that suits the first, normal set.

    Scores far beyond that set are counted in the outermost bins.
    """
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    everything = np.concatenate(list(sets.values()))
    low, high = np.quantile(next(iter(sets.values())), [0.005, 0.995])
    reach = everything.min(), everything.max()
    span = max(high - low, 1e-9)
    bins = np.linspace(
        max(reach[0], low - 4 * span), max(low + span, min(reach[1], high + 4 * span)), 50
    )
    for name, values in sets.items():
        shares = np.full(len(values), 1 / len(values))
        axes.hist(
            np.clip(values, bins[0], bins[-1]),
            bins.tolist(),
            weights=shares,
            alpha=0.55,
            label=literal(name),
        )
    if beyond := int((everything > bins[-1]).sum()):
        note = f"the last bar holds {beyond} beyond it, up to {everything.max():.3g}"
        axes.set_title(note, loc="right", size=9)
    if beyond := int((everything < bins[0]).sum()):
        axes.set_title(f"the first holds {beyond} below it", loc="left", size=9)
    axes.set(xlabel="score (higher is more unusual)", ylabel="share of items")
    axes.legend(frameon=False)
    return figure


class Place(NamedTuple):
    """The position of a vertical line through a plot, in fractions of the picture's size."""

    left: float
    top: float
    height: float


def places_of(figure: Figure, values: Sequence[float]) -> list[Place]:
    """Return where lines at these x values lie in the picture, widening the axis to hold them."""
    (axes,) = figure.axes
    axes.update_datalim([(value, 0) for value in values])
    axes.autoscale_view()
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # or saving could move the axes again
    box, (low, high) = axes.get_position(), axes.get_xlim()
    lefts = (box.x0 + box.width * (value - low) / (high - low) for value in values)
    return [Place(left, 1 - box.y1, box.height) for left in lefts]


def roc_and_pr(inliers: np.ndarray, outliers: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    _draw_curves(figure, {name: (inliers, values) for name, values in outliers.items()})
    return figure


def roc_and_pr_of_methods(sets: Mapping[str, Curves]) -> Figure:
    """Draw a row for each set of outliers, with a curve for each method."""
    figure = Figure(figsize=(8, 3.6 * len(sets)), layout="constrained")
    rows = figure.subfigures(len(sets), squeeze=False)[:, 0]
    for row, (name, curves) in zip(rows, sets.items(), strict=True):
        row.suptitle(f"Outliers:{literal(name)}")
        _draw_curves(row, curves)
    return figure


def _draw_curves(figure: FigureBase, curves: Curves) -> None:
    roc, pr = figure.subplots(1, 2)
    for name, (inliers, outliers) in curves.items():
        metrics = separation(inliers, outliers)
        false, true, _ = roc_curve(*labelled(inliers, outliers))
        roc.plot(false, true, label=f"{literal(name)} ({metrics['auroc']:.3f})")
        precision, recall, _ = precision_recall_curve(*labelled(inliers, outliers))
        pr.plot(recall, precision, label=f"{literal(name)} ({metrics['aupr']:.3f})")
    roc.set(title="ROC", xlabel="normal items flagged", ylabel="outliers flagged")
    pr.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    for axes in (roc, pr):
        axes.legend(frameon=False, fontsize=8)


def trade_off(good: np.ndarray, bad: np.ndarray, rejects: Share, escapes: Share) -> Figure:
    """Plot missed defects against false alarms at every threshold, and mark the chosen one."""
    figure = Figure(figsize=(4.2, 3.2), layout="constrained")
    axes = figure.subplots()
    rejected, found, _ = roc_curve(*labelled(good, bad))
    axes.plot(rejected, 1 - found, color="0.55", label="other thresholds")
    x, y = ([[share.value - share.low], [share.high - share.value]] for share in (rejects, escapes))
    axes.errorbar(rejects.value, escapes.value, y, x, "ko", capsize=3, label="this one")
    right, top = (min(1.02, 2.5 * share.high) for share in (rejects, escapes))
    axes.set(xlabel="rejects", ylabel="escapes", xlim=(-right / 30, right), ylim=(-top / 30, top))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=8, loc="upper right")
    return figure


def calibration(p_values: np.ndarray | None, calibration_items: int) -> Figure:
    """Plot the share of items flagged at each rate, with the 95% band expected of normal items."""
    figure = Figure(figsize=(4.2, 3.6), layout="constrained")
    axes = figure.subplots()
    ranks = np.unique(np.linspace(1, calibration_items, 100).astype(int))
    rates = ranks / (calibration_items + 1)
    shape = (ranks, calibration_items + 1 - ranks)
    if p_values is None:
        band = np.array(scipy.stats.beta.interval(0.95, *shape))
    else:
        band = np.array(scipy.stats.betabinom.interval(0.95, len(p_values), *shape)) / len(p_values)
        axes.plot(rates, (p_values[:, None] <= rates).mean(0), color="C1", label="observed")
    axes.fill_between(rates, *band, color="0.85", label="expected of normal items")
    axes.set(
        xlabel="false-alarm rate asked for", ylabel="share flagged", xlim=(0, 1), ylim=(0, 1.01)
    )
    axes.legend(frameon=False, fontsize=8, loc="lower right")
    return figure
