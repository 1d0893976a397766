"""`nads figures`: drawing the paper's figures from a run, a comparison or a saved detector."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from ..common.files import read_json, write_bytes
from ..common.progress import Watcher, unwatched
from ..common.signatures import check_replaceable, signed_pdf, signed_png
from ..common.tensors import read_tensors
from ..data.reader import open_data
from ..data.source import Source
from ..detection.fitted import FittedDetector
from ..errors import NadsError
from ..evaluation.bootstrap import read_scores
from ..figures.architecture import likeliest_cells
from ..figures.depth import operations_by_depth
from ..figures.ensemble_size import auroc_by_size, growing_histograms
from ..figures.pictures import as_image, pdf, png
from ..figures.plots import roc_and_pr_of_methods
from ..flow.quantisation import quantise
from ..flow.spaces import find_space
from ..method.ensemble import FlowEnsemble
from ..run.folder import SEARCH, Run
from ..scores.waic import Waic
from ..search.distribution import ArchitectureDistribution
from ..waic import nats_per, waic
from .grid import Comparison

_ROWS, _COLUMNS, _TEMPERATURE = 8, 8, 0.7  # of the samples
_MAX_ORDERS = 10

Pictures = Iterator[tuple[str, Figure | Image.Image]]


def write_figures(
    folder: Path,
    out: Path,
    inliers: str | None = None,
    outliers: Sequence[str] = (),
    watch: Watcher = unwatched,
) -> list[Path]:
    """Write each figure that applies, and return the paths. The test sets default to the run's.

    Of a comparison, the run of its first method and seed is drawn.
    """
    is_own_folder = out == folder / "figures"  # earlier releases did not sign the figures there
    if Comparison.is_in(folder):
        folder = folder / str(Comparison.open(folder).first)
    detector = FittedDetector.load(folder)
    run = Run.open(folder) if (folder / "run.json").exists() else None
    if run is not None:
        inliers, outliers = inliers or run.settings.inliers, outliers or run.settings.outliers
    if bool(inliers) != bool(outliers):
        raise NadsError("Give both inliers and outliers to evaluate on, or neither.")
    sources = {name: open_data(name) for name in (inliers, *outliers)} if inliers else {}

    written = []
    for pictures in (
        _search_plots(detector),
        _samples(detector, run),
        _ood_plots(detector, run, sources, watch),
    ):
        for name, picture in pictures:
            files = {out / f"{name}.png": signed_png(png(picture))}
            if isinstance(picture, Figure):
                files[out / f"{name}.pdf"] = signed_pdf(pdf(picture))
            for path, content in files.items():
                if not (is_own_folder and path.suffix == ".png"):
                    check_replaceable(path)
                write_bytes(path, content)
                written.append(path)
    return written


def growing_waic(log_likelihoods: Tensor, ensemble: FlowEnsemble) -> np.ndarray:
    """Return the WAIC of the first 1, 2, ... members, for several rotations of their order.

    `log_likelihoods` has shape (members, items), and the result (orders, sizes, items).
    """
    score, count = ensemble.spec.scores["waic"], len(log_likelihoods)
    assert isinstance(score, Waic)
    values = log_likelihoods / nats_per(score.unit, ensemble.dimensions)
    weights = ensemble.weights.cpu().clamp_min(1e-300)  # the weights of equation 5 can underflow

    def of(members: Tensor) -> Tensor:
        return waic(values[members], score.penalty, weights[members] / weights[members].sum())

    orders = [torch.arange(count).roll(-shift) for shift in range(min(count, _MAX_ORDERS))]
    return np.array([[of(order[: size + 1]).numpy() for size in range(count)] for order in orders])


def _search_plots(detector: FittedDetector) -> Pictures:
    for name, spec in detector.spec.flows.items():
        probabilities = ArchitectureDistribution.from_json(spec.distribution).probabilities
        if not probabilities:
            continue
        yield f"{name}-operations-by-depth", operations_by_depth(probabilities)
        if cells := likeliest_cells(probabilities):
            yield f"{name}-likeliest-cells", cells


def _samples(detector: FittedDetector, run: Run | None) -> Pictures:
    if (spec := detector.spec.flows.get("pixels")) is None:
        return
    yield "samples", as_image(make_grid(detector.sample(_ROWS * _COLUMNS, _TEMPERATURE), _COLUMNS))
    if run is not None and (shared := run.weights(SEARCH, "pixels")).exists():
        shape, flow = detector.spec.input.extractors["pixels"].shape, spec.members[0]
        space = find_space(flow.space)(shape, **flow.sizes)
        space.load_state_dict(read_tensors(shared))
        distribution = ArchitectureDistribution.from_json(spec.distribution)
        generator = torch.Generator().manual_seed(0)
        flows = (space.freeze(distribution.sample(generator)) for _ in range(_ROWS))
        images = torch.cat([flow.sample(_COLUMNS, _TEMPERATURE, generator) for flow in flows])
        yield "samples-without-retraining", as_image(make_grid(quantise(images), _COLUMNS))


def _ood_plots(
    detector: FittedDetector, run: Run | None, sources: Mapping[str, Source], watch: Watcher
) -> Pictures:
    if not sources:
        return
    short = [Path(name).name for name in sources]
    names = short if len(set(short)) == len(short) else list(sources)
    seen = {
        name: detector.score(source, watch, f"score {name}")
        for name, source in zip(names, sources.values(), strict=True)
    }
    for name, scored in seen.items():
        if not len(scored.readable()["default"]):
            raise NadsError(f"Nothing in {name} can be read.")
    normal, *others = names

    inliers, *outliers = sources
    for score in ("waic", "default"):
        sets = {}
        for name, given in zip(others, outliers, strict=True):
            good, bad = seen[normal].readable(), seen[name].readable()
            labels = {score: f"{score}, this run", "likelihood": "likelihood alone"}
            curves = {labels[own]: (good[own], bad[own]) for own in labels if own in good}
            sets[name] = curves | dict(_rivals(run, score, inliers, given) if run else ())
        yield f"roc-and-pr-{score}", roc_and_pr_of_methods(sets)
    for view, ensemble in detector.scorer.flows.items():
        grown = {
            name: growing_waic(scored.readable_log_likelihoods(view), ensemble)
            for name, scored in seen.items()
        }
        yield f"{view}-waic-by-size", growing_histograms({n: v[0] for n, v in grown.items()})
        yield f"{view}-auroc-by-size", auroc_by_size(grown[normal], {n: grown[n] for n in others})


def _rivals(
    run: Run, score: str, inliers: str, outliers: str
) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Yield the stored scores of the other methods in the run's comparison, at the same seed."""
    own = run.folder.resolve()
    if not Comparison.is_in(root := own.parent.parent):
        return
    for method in Comparison.open(root).methods:
        if (folder := root / method / own.name) == own or not (folder / "metrics.json").exists():
            continue
        rival = Run.open(folder)
        metrics = read_json(rival.metrics_file)
        scores = metrics["outliers"].get(outliers)
        if scores and metrics["inliers"] == inliers and rival.scores_file.exists():
            # A classifier has one score, which stands beside each of ours.
            stored = read_scores(
                rival.scores_file, score if score in scores else "default", outliers
            )
            yield method, stored
