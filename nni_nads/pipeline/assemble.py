"""The last stage: join the members into a calibrated detector, and measure it."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import hardware
from ..data.reader import open_data
from ..data.source import Source
from ..detection import gallery
from ..detection.calibrated import CalibratedEnsemble, Scored, build_scorer
from ..detection.ensemble import Evidence
from ..detection.observer import Observer
from ..detection.scorer import default_terms
from ..detection.spec import DetectorSpec, EnsembleSpec, View
from ..detection.storage import read_tensors
from ..evaluation.metrics import evaluate
from ..files import read_json
from ..flow.quantisation import bits_per_dimension
from ..progress import Progress, Watcher
from ..report.board import Board
from ..waic import nats_per, waic
from .cache import cached_views
from .plan import Plan, space_sizes
from .run import ASSEMBLE, SEARCH, Run
from .search import learned_distribution


def assemble(run: Run, plan: Plan, source: Source, watch: Watcher) -> CalibratedEnsemble:
    spec = DetectorSpec(
        settings={k: v for k, v in run.settings.given().items() if k != "out"},
        input=plan.input,
        ensembles={view: _ensemble_spec(run, plan, view) for view in plan.views},
        default=default_terms(plan.input.views),
        false_alarm_rate=run.settings.false_alarm_rate,
    )
    scorer = build_scorer(spec)
    for view, ensemble in scorer.ensembles.items():
        for stage, member in zip(run.members, ensemble.members, strict=True):
            member.load_state_dict(read_tensors(run.weights(stage, view)))
    empty = gallery.Gallery(*[torch.zeros(0)] * 3)
    detector = CalibratedEnsemble(spec, Observer(plan.input), scorer.to(hardware.device()), empty)

    scorer.fit(_validation_evidence(detector, run, plan))
    batches = []
    for views in _cached(detector, run, plan, range(len(plan.items))):
        batches.append(scorer.scores(detector.evidence(views)))
        done = min(len(batches) * detector.observer.batch_size, len(plan.items))
        watch(Progress("calibrate", done, len(plan.items)))
    scores = {name: torch.cat([b[name] for b in batches]).cpu().numpy() for name in batches[0]}
    detector.recalibrate(Scored({k: v[plan.rows("calibration")] for k, v in scores.items()}, {}))
    _fill_gallery(detector, run, plan, source, scores["default"])
    detector.save(run.detector)
    return detector


def measure(run: Run, plan: Plan, detector: CalibratedEnsemble, watch: Watcher) -> dict[str, Any]:
    """The run's metrics, which also go to TensorBoard."""
    evidence = _validation_evidence(detector, run, plan)
    views = {view: _view_metrics(run, detector, view, evidence[view]) for view in plan.views}
    metrics: dict[str, Any] = {
        "held_out_waic": sum(own["held_out_waic"] for own in views.values()),
        "views": views,
        "inliers": run.settings.inliers,
        "outliers": {},
    }

    def scores_of(name: str) -> dict[str, np.ndarray]:
        return detector.score(open_data(name), watch, f"score {Path(name).name}").readable()

    with Board(run.tensorboard / ASSEMBLE) as board:
        board.histograms(
            "calibration", {k: np.array(v) for k, v in detector.spec.calibration.items()}
        )
        if "pixels" in plan.views:
            board.images("samples", detector.sample(40))
        if run.settings.inliers is not None:
            inliers = scores_of(run.settings.inliers)
            outliers = {name: scores_of(name) for name in run.settings.outliers}
            metrics["outliers"] = evaluate(inliers, outliers)
            board.separation(inliers, outliers)
        board.hparams(next(iter(plan.views.values())).model_dump(), headline(metrics))
    return metrics


def headline(metrics: dict[str, Any]) -> dict[str, float]:
    """The metrics as one flat row. "default" is the mean AUROC, or without outliers the WAIC."""
    row = {"held_out_waic": metrics["held_out_waic"]}
    for view, own in metrics["views"].items():
        row |= {f"{view}_{name}": own[name] for name in ("bits_per_dim", "effective_size")}
    sets = list(metrics["outliers"].values())
    for score in sets[0] if sets else ():
        row[f"auroc_{score}"] = float(np.mean([scores[score]["auroc"] for scores in sets]))
    return {"default": row.get("auroc_default", row["held_out_waic"]), **row}


def _ensemble_spec(run: Run, plan: Plan, view: View) -> EnsembleSpec:
    settings, distribution = plan.views[view], learned_distribution(run, view)
    architectures = [read_json(run.result(stage, view))["architecture"] for stage in run.members]
    log_weights = torch.stack([distribution.log_prob(a) for a in architectures])  # equation 5
    if settings.weighting == "uniform":
        log_weights.zero_()
    return EnsembleSpec(
        space=settings.space,
        sizes=space_sizes(settings),
        architectures=architectures,
        weights=log_weights.softmax(0).tolist(),
        distribution=distribution.to_json(),
        bits=settings.bits,
        score_lambda=settings.score_lambda,
        score_unit=settings.score_unit,
    )


def _cached(
    detector: CalibratedEnsemble, run: Run, plan: Plan, rows: range
) -> Iterator[dict[View, Tensor]]:
    caches, step = cached_views(run, plan), detector.observer.batch_size
    for start in range(0, len(rows), step):
        yield {view: cache[rows[start : start + step]] for view, cache in caches.items()}


def _validation_evidence(
    detector: CalibratedEnsemble, run: Run, plan: Plan
) -> dict[View, Evidence]:
    batches = [detector.evidence(v) for v in _cached(detector, run, plan, plan.rows("validation"))]
    return {view: Evidence.join([batch[view] for batch in batches]) for view in plan.views}


def _fill_gallery(
    detector: CalibratedEnsemble, run: Run, plan: Plan, source: Source, scores: np.ndarray
) -> None:
    rows = plan.rows("training")[: gallery.MAX_REFERENCES]
    references = plan.training[: len(rows)]
    embeddings = torch.cat([gallery.embed(views) for views in _cached(detector, run, plan, rows)])

    # A Gaussian over hundreds of features hides the outliers that it was fitted to. Their distance
    # from their neighbours does not, so for vectors that stands in for the score.
    unusual = [scores] if any(term.view != "vector" for term in detector.spec.default) else []
    if "vector" in plan.views:
        batches = _cached(detector, run, plan, range(len(plan.items)))
        unusual.append(np.concatenate([gallery.isolation(v, embeddings) for v in batches]))
    in_turn = np.argsort(-np.stack(unusual), kind="stable").T.flatten()
    suspects = [plan.items[row] for row in dict.fromkeys(in_turn)][: gallery.MAX_SUSPECTS]

    def thumbnails(items: list[int]) -> Tensor:
        if len(plan.input.shape) == 1:
            return torch.zeros(0)
        return source.read(items, gallery.thumbnail_shape(plan.input.shape)).values

    detector.gallery = gallery.Gallery(embeddings, thumbnails(references), thumbnails(suspects))
    detector.spec.references = [source.names[i] for i in references]
    detector.spec.suspects = [source.names[i] for i in suspects]


def _view_metrics(
    run: Run, detector: CalibratedEnsemble, view: View, validation: Evidence
) -> dict[str, float]:
    ensemble = detector.scorer.ensembles[view]
    log_likelihoods, weights = validation.log_likelihoods.T, ensemble.weights
    dimensions, bits = math.prod(ensemble.shape), ensemble.spec.bits if view == "pixels" else 0
    in_bits = log_likelihoods / nats_per("bits_per_dim", dimensions)
    return {
        "held_out_waic": waic(in_bits, 1.0, weights).mean().item() - bits,
        "held_out_waic_nats": waic(log_likelihoods, 1.0, weights).mean().item()
        - bits * dimensions * math.log(2),
        "bits_per_dim": bits_per_dimension(log_likelihoods.mean().item(), dimensions, bits),
        "effective_size": 1 / weights.square().sum().item(),
        "parameters": sum(parameter.numel() for parameter in ensemble.parameters()),
        "search_seconds": read_json(run.result(SEARCH, view))["seconds"],
    }
