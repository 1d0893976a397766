"""Means and confidence intervals of finished runs' metrics, over their seeds."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from ..common.files import read_json, read_versioned
from ..errors import NadsError
from ..evaluation.bootstrap import read_scores, resampled_aurocs
from ..pipeline.measure import mean_aurocs
from ..run.folder import FORMAT, Run

# The metrics that are added up over a run's ensembles.
_LIKELIHOODS = ("bits_per_dim", "held_out_waic", "test_bits_per_dim", "test_waic")
_SUMMED = (*_LIKELIHOODS, "parameters", "search_seconds", "backbone_work")
_NOT_THE_METHOD = {"data", "inliers", "outliers", "out", "seed"}


class Measure(NamedTuple):
    """A metric's name, and the outlier set and the score that it is of, where those apply."""

    name: str
    outliers: str = ""
    score: str = ""


LIKELIHOOD, DETECTION = Measure("test_bits_per_dim"), Measure("mean_auroc", score="default")


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half of the 95% interval

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """Return the mean with Student's t interval. A single value has no interval."""
        if len(values) == 1:
            return cls(values[0], None)
        margin = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
        return cls(float(np.mean(values)), float(margin))


class Result(NamedTuple):
    method: str
    measure: Measure
    values: dict[int, float]  # by seed
    estimate: Estimate
    difference: Estimate | None  # from the first method, seed by seed: a seed fixes the splits


class Datum(NamedTuple):
    """One run's value of a measure."""

    run: Run
    measure: Measure
    value: float

    def is_like(self, other: "Datum") -> bool:
        """Tell whether two values compare. Likelihoods of other pixels or features do not."""
        return self.measure.name not in _LIKELIHOODS or _modelled(self.run) == _modelled(other.run)


def summarise(runs: Sequence[Run]) -> list[Result]:
    """Return a `Result` for each method and measure, with its difference from the first method."""
    _check_comparable(runs)
    figures: dict[str, dict[Measure, dict[int, Datum]]] = defaultdict(lambda: defaultdict(dict))
    for method, run in zip(_method_names(runs), runs, strict=True):
        for measure, value in _measured(read_json(run.metrics_file)).items():
            if run.settings.seed in figures[method][measure]:
                raise NadsError(f"{run.folder} repeats seed {run.settings.seed} of {method}.")
            figures[method][measure][run.settings.seed] = Datum(run, measure, value)

    first = next(iter(figures.values()))
    results = []
    for method, measures in figures.items():
        for measure, by_seed in measures.items():
            reference = {} if measures is first else first.get(measure, {})
            gaps = [
                datum.value - reference[seed].value
                for seed, datum in by_seed.items()
                if seed in reference and datum.is_like(reference[seed])
            ]
            values = {seed: datum.value for seed, datum in by_seed.items()}
            estimate = _estimate(list(by_seed.values()))
            difference = Estimate.of(gaps) if gaps else None
            results.append(Result(method, measure, values, estimate, difference))
    return results


def _estimate(seeds: Sequence[Datum]) -> Estimate:
    """Estimate a mean over seeds. A lone AUROC's interval is a bootstrap's over the test items."""
    (run, (name, outliers, score), value), *others = seeds
    if others or name != "auroc" or not run.scores_file.exists():
        return Estimate.of([datum.value for datum in seeds])
    aurocs = resampled_aurocs(*read_scores(run.scores_file, score, outliers))
    return Estimate(value, 1.96 * float(aurocs.std(ddof=1)))


def _modelled(run: Run) -> tuple[Any, ...]:
    """Return what a run's likelihood is the likelihood of."""
    views, shape = read_json(run.metrics_file)["views"], read_json(run.plan_file)["input"]["shape"]
    return shape, {
        view: run.settings.bits if view == "pixels" else run.settings.features for view in views
    }


def _measured(metrics: dict[str, Any]) -> dict[Measure, float]:
    figures = dict(metrics.get("classifier", {}))
    if views := metrics.get("views"):
        names = [name for name in _SUMMED if all(name in view for view in views.values())]
        figures = {name: sum(view[name] for view in views.values()) for name in names}
    measured = {Measure(name): value for name, value in figures.items()}
    for score, value in mean_aurocs(metrics).items():
        measured[DETECTION._replace(score=score)] = value
    for outliers, scores in metrics["outliers"].items():
        for score, row in scores.items():
            measured |= {Measure(name, outliers, score): value for name, value in row.items()}
    return measured


def _method_names(runs: Sequence[Run]) -> list[str]:
    """Name each run's method by its folder METHOD/seed-N, or else by the settings that differ."""
    settings = [run.settings.model_dump(exclude=_NOT_THE_METHOD) for run in runs]
    differing = [key for key in settings[0] if any(s[key] != settings[0][key] for s in settings)]
    return [
        run.folder.resolve().parent.name
        if re.fullmatch(r"seed-\d+", run.folder.resolve().name)
        else " ".join(f"{key}={values[key]}" for key in differing) or values["strategy"]
        for run, values in zip(runs, settings, strict=True)
    ]


def _check_comparable(runs: Sequence[Run]) -> None:
    def data_of(run: Run) -> tuple[str, str]:
        if not run.metrics_file.exists():
            raise NadsError(f"The run in {run.folder} has not finished.")
        fingerprint = read_versioned(run.plan_file, FORMAT)["fingerprint"]
        return fingerprint, read_json(run.metrics_file)["inliers"]

    first = data_of(runs[0])
    for run in runs[1:]:
        if data_of(run) != first:
            raise NadsError(
                f"{runs[0].folder} and {run.folder} differ in their normal data or their inliers, "
                "so their figures do not compare."
            )
