"""A finished detector's figures, for metrics.json and for TensorBoard."""

import math
from typing import Any

import numpy as np

from ..data.layouts import ALL, KnownItems, recognised
from ..data.source import Source
from ..detection.ensemble import Ensemble
from ..detection.fitted import FittedDetector
from ..detection.scoring import Scored
from ..detection.spec import PHOTO
from ..evaluation.record import record_of
from ..files import read_json
from ..progress import Watcher
from ..report.board import Board
from ..settings import Settings
from ..waic import nats_per, waic
from .inspection.assemble import inspection_metrics
from .plan import Plan
from .run import ASSEMBLE, SEARCH, Run


def known_items(settings: Settings) -> KnownItems | None:
    """What a run is evaluated on: the sets that were named, or else its layout's own."""
    if settings.inliers:
        return KnownItems.of(settings.inliers, settings.outliers)
    layout = recognised(settings.data)
    return layout and layout.known


def measure(
    run: Run, plan: Plan, detector: FittedDetector, source: Source, watch: Watcher
) -> dict[str, Any]:
    known = known_items(run.settings)
    inliers = detector.score(known.good, watch, "score good") if known and plan.views else None
    record = known and record_of(detector, known, watch, good=inliers)
    if plan.inspection:
        views, settings = {PHOTO: inspection_metrics(run, detector)}, plan.inspection.search
    else:
        settings = next(iter(plan.views.values()))
        validation = detector.score(source.subset(plan.validation), watch, "score held out")
        views = {
            view: _view_metrics(run, view, ensemble, validation, inliers)
            for view, ensemble in detector.scorer.ensembles.items()
        }
    waics = [own["held_out_waic"] for own in views.values() if "held_out_waic" in own]
    metrics = {
        "held_out_waic": sum(waics) if waics else None,  # a handful of photos holds none out
        "views": views,
        "inliers": run.settings.inliers,
        "outliers": record.results if record else {},
    }
    if detector.spec.whole:
        metrics["members"] = [str(member) for member in detector.spec.whole.members]
    board = Board(run.tensorboard / ASSEMBLE)
    board.histograms("calibration", {k: detector.calibration(k) for k in detector.scorer.terms})
    if "pixels" in plan.views:
        board.images("samples", detector.sample(40))
    if record:
        board.separation(record.inliers, record.outliers)
    unit = "bits_per_label" if plan.inspection else "bits_per_dim"
    final = {k.replace("out_waic", f"out_waic_{unit}"): v for k, v in headline(metrics).items()}
    board.hparams(settings.model_dump(), final)
    return metrics


def headline(metrics: dict[str, Any]) -> dict[str, float]:
    """The metrics as one flat row. "default" is the mean AUROC, or without outliers the WAIC."""
    held_out = metrics["held_out_waic"]
    row = {} if held_out is None else {"held_out_waic": held_out}
    for view, own in metrics["views"].items():
        if view != PHOTO:  # whose flows are seldom kept
            row |= {f"{view}_{name}": own[name] for name in ("bits_per_dim", "effective_size")}
    row |= {f"auroc_{score}": value for score, value in mean_aurocs(metrics).items()}
    default = row.get("auroc_default", held_out)
    return row if default is None else {"default": default, **row}


def mean_aurocs(metrics: dict[str, Any]) -> dict[str, float]:
    """Each score's, over the sets of outliers. The kinds of one set are taken together."""
    sets = metrics["outliers"]
    sets = [sets[ALL]] if ALL in sets else list(sets.values())
    scores = sets[0] if sets else ()
    return {score: float(np.mean([own[score]["auroc"] for own in sets])) for score in scores}


def _view_metrics(
    run: Run, view: str, ensemble: Ensemble, validation: Scored, inliers: Scored | None
) -> dict[str, float]:
    bits_per_dim, waic_bits, waic_nats = _density_figures(ensemble, view, validation)
    metrics = {
        "held_out_waic": waic_bits,
        "held_out_waic_nats": waic_nats,
        "bits_per_dim": bits_per_dim,
        "effective_size": 1 / ensemble.weights.square().sum().item(),
        "parameters": sum(parameter.numel() for parameter in ensemble.parameters()),
        "search_seconds": read_json(run.result(SEARCH, view))["seconds"],
    }
    if inliers:  # the validation items also pick each member's checkpoint, and these do not
        names = ("test_bits_per_dim", "test_waic", "test_waic_nats")
        metrics |= zip(names, _density_figures(ensemble, view, inliers), strict=True)
    return metrics


def _density_figures(ensemble: Ensemble, view: str, scored: Scored) -> tuple[float, float, float]:
    """Bits per dimension, and WAIC in those and in nats. For pixels, of the discrete values."""
    nats, weights = scored.readable_log_likelihoods(view), ensemble.weights.cpu()
    unit = nats_per("bits_per_dim", math.prod(ensemble.view.shape))
    bits_per_dim = ensemble.view.bits_per_dim
    return (
        bits_per_dim(nats.mean().item()),
        -bits_per_dim(waic(nats / unit, 1.0, weights).mean().item() * unit),
        -bits_per_dim(waic(nats, 1.0, weights).mean().item()) * unit,
    )
