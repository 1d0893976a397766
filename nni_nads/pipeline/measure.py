"""A finished detector's figures, for metrics.json and for TensorBoard."""

from typing import Any

import numpy as np
from torch import Tensor

from .. import presets
from ..backbones.network import Layer
from ..data.layouts import ALL, KnownItems, recognised
from ..data.source import Source
from ..detection.ensemble import Ensemble
from ..detection.fitted import FittedDetector
from ..detection.scoring import Scored
from ..detection.spec import DetectorSpec
from ..evaluation.bootstrap import write_scores
from ..evaluation.record import record_of
from ..files import read_json
from ..flow.quantisation import bits_per_dimension
from ..progress import Watcher
from ..report.board import Board
from ..settings import Settings
from ..waic import nats_per, waic
from .plan import PHOTO, WHOLE, Plan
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
    flows = {name: own for name, own in detector.scorer.ensembles.items() if own.flows}
    inliers = detector.score(known.good, watch, "score good") if known and flows else None
    record = known and record_of(detector, known, watch, good=inliers)
    if flows:
        validation = detector.score(source.subset(plan.validation), watch, "score held out")
        views = {k: _flow_metrics(run, k, own, validation, inliers) for k, own in flows.items()}
    else:
        views = {PHOTO: _photo_metrics(run, detector)}
    waics = [own["held_out_waic"] for own in views.values() if "held_out_waic" in own]
    metrics: dict[str, Any] = {
        "held_out_waic": sum(waics) if waics else None,  # a handful of photos holds none out
        "views": views,
        "inliers": run.settings.inliers,
        "outliers": record.results if record else {},
    }
    if whole := detector.spec.ensembles.get(WHOLE):
        metrics["members"] = [str(member) for member in whole.members]
    board = Board(run.tensorboard / ASSEMBLE)
    board.histograms("calibration", {k: detector.calibration(k) for k in detector.scorer.terms})
    if "pixels" in flows:
        board.images("samples", detector.sample(40))
    if (inspection := detector.spec.inspection) and inspection.trades:
        board.trades(inspection.trades)
    if record:
        board.separation(record.inliers, record.outliers)
        write_scores(run.scores_file, record.inliers, record.outliers)
    unit = "bits_per_dim" if flows else "bits_per_label"
    final = {k.replace("out_waic", f"out_waic_{unit}"): v for k, v in headline(metrics).items()}
    board.hparams(next(iter(plan.ensembles.values())).settings.model_dump(), final)
    return metrics


def headline(metrics: dict[str, Any]) -> dict[str, float]:
    """The metrics as one flat row. "default" is the mean AUROC, or without outliers the WAIC."""
    held_out = metrics["held_out_waic"]
    row = {} if held_out is None else {"held_out_waic": held_out}
    for name, own in metrics["views"].items():
        if name != PHOTO:
            row |= {f"{name}_{key}": own[key] for key in ("bits_per_dim", "effective_size")}
    row |= {f"auroc_{score}": value for score, value in mean_aurocs(metrics).items()}
    default = row.get("auroc_default", held_out)
    return row if default is None else {"default": default, **row}


def mean_aurocs(metrics: dict[str, Any]) -> dict[str, float]:
    """Each score's, over the sets of outliers. The kinds of one set are taken together."""
    sets = metrics["outliers"]
    sets = [sets[ALL]] if ALL in sets else list(sets.values())
    scores = sets[0] if sets else ()
    return {score: float(np.mean([own[score]["auroc"] for own in sets])) for score in scores}


def _photo_metrics(run: Run, detector: FittedDetector) -> dict[str, Any]:
    """WAIC is of the labelled photos, under the members as they were kept."""
    spec = detector.spec
    assembled = read_json(path) if (path := run.result(ASSEMBLE, PHOTO)).exists() else {}
    waic = {"held_out_waic": -assembled["label_bits"]} if "label_bits" in assembled else {}
    return waic | {
        "effective_size": float(len(spec.members)),
        "search_seconds": read_json(run.result(SEARCH, PHOTO))["seconds"],
        "backbone_work": _backbone_work(spec),
        "smallest_defect": spec.inspection and spec.inspection.smallest_defect,
        "members": [str(member) for member in spec.members],
    }


def _backbone_work(spec: DetectorSpec) -> float:
    """For a photo, in whole passes at 224. A scale is one pass, to its deepest layer."""
    work, alignment = 0.0, spec.input.tiling and spec.input.tiling.alignment
    share = alignment.share if alignment else 1.0  # of the photo's side, that is looked at
    for scale, names in spec.wanted.items():
        extractors = [spec.input.extractors[name] for name in names]
        depths = [(own.layer or Layer(1, 0)).depth for own in extractors if own.uses_backbone]
        work += max(depths, default=0) * (share * scale / presets.BACKBONE_SIDE) ** 2
    return work


def _flow_metrics(
    run: Run, name: str, ensemble: Ensemble, validation: Scored, inliers: Scored | None
) -> dict[str, float]:
    bits_per_dim, waic_bits, waic_nats = _density_figures(ensemble, name, validation)
    metrics = {
        "held_out_waic": waic_bits,
        "held_out_waic_nats": waic_nats,
        "bits_per_dim": bits_per_dim,
        "effective_size": 1 / ensemble.weights.square().sum().item(),
        "parameters": sum(parameter.numel() for parameter in ensemble.parameters()),
        "search_seconds": read_json(run.result(SEARCH, name))["seconds"],
    }
    if inliers:  # the validation items also pick each member's checkpoint, and these do not
        names = ("test_bits_per_dim", "test_waic", "test_waic_nats")
        metrics |= zip(names, _density_figures(ensemble, name, inliers), strict=True)
    return metrics


def _density_figures(ensemble: Ensemble, name: str, scored: Scored) -> tuple[float, float, float]:
    """Bits per dimension, and WAIC in those and in nats. For pixels, of the discrete values."""
    nats, weights = scored.readable_log_likelihoods(name), ensemble.weights.cpu()
    unit = nats_per("bits_per_dim", ensemble.dimensions)

    def bits_per_dim(log_density: Tensor) -> float:
        return bits_per_dimension(
            log_density.mean().item(), ensemble.dimensions, ensemble.flows[0].bits
        )

    return (
        bits_per_dim(nats),
        -bits_per_dim(waic(nats / unit, 1.0, weights) * unit),
        -bits_per_dim(waic(nats, 1.0, weights)) * unit,
    )
