"""A finished detector's figures, for metrics.json and for TensorBoard."""

import math
from typing import Any

import numpy as np

from ..data.layouts import ALL, KnownItems, recognised
from ..detection.ensemble import Ensemble
from ..detection.fitted import FittedDetector
from ..detection.scoring import Scored, score_batches
from ..detection.spec import PHOTO
from ..evaluation.record import record_of
from ..files import read_json
from ..progress import Watcher
from ..report.board import Board
from ..settings import Settings
from ..waic import nats_per, waic
from .cache import cached_batches
from .inspection.assemble import inspection_metrics
from .plan import Plan
from .run import ASSEMBLE, SEARCH, Run


def known_items(settings: Settings) -> KnownItems | None:
    """What a run is evaluated on: the sets that were named, or else its layout's own."""
    if settings.inliers:
        return KnownItems.of(settings.inliers, settings.outliers)
    layout = recognised(settings.data)
    return layout and layout.known


def measure(run: Run, plan: Plan, detector: FittedDetector, watch: Watcher) -> dict[str, Any]:
    known = known_items(run.settings)
    inliers = detector.score(known.good, watch, "score good") if known and plan.views else None
    record = known and record_of(detector, known, watch, good=inliers)
    if plan.inspection:
        views, settings = {PHOTO: inspection_metrics(run, detector)}, plan.inspection.search
    else:
        rows, settings = plan.rows("validation"), next(iter(plan.views.values()))
        validation = score_batches(detector.scorer, cached_batches(run, plan, rows), len(rows))
        views = {
            view: _view_metrics(run, view, ensemble, validation, inliers)
            for view, ensemble in detector.scorer.ensembles.items()
        }
    metrics = {
        "held_out_waic": sum(own["held_out_waic"] for own in views.values()),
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
    final = {
        name.replace("_waic", "_waic_bits_per_dim"): v for name, v in headline(metrics).items()
    }
    board.hparams(settings.model_dump(), final)
    return metrics


def headline(metrics: dict[str, Any]) -> dict[str, float]:
    """The metrics as one flat row. "default" is the mean AUROC, or without outliers the WAIC."""
    row = {"held_out_waic": metrics["held_out_waic"]}
    for view, own in metrics["views"].items():
        row |= {f"{view}_{name}": own[name] for name in ("bits_per_dim", "effective_size")}
    row |= {f"auroc_{score}": value for score, value in mean_aurocs(metrics).items()}
    return {"default": row.get("auroc_default", row["held_out_waic"]), **row}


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
