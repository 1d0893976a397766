"""The report: one HTML file that needs nothing beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import scipy.stats

from ..data.source import Source
from ..detection import conformal
from ..detection.fitted import FittedDetector
from ..detection.scoring import Scored
from ..detection.spec import PHOTO
from ..evaluation.metrics import evaluate
from ..progress import Watcher, unwatched
from ..search.distribution import ArchitectureDistribution
from . import plots
from .architecture import choice_bars, likeliest_cells, probability_map
from .pictures import as_image, data_url, with_heat

MAX_SHOWN = 24
_MAX_UNREADABLE = 200


class Judged(NamedTuple):
    name: str
    source: Source
    scored: Scored
    p_values: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return self.scored.readable()["default"]


def render(
    detector: FittedDetector,
    data: tuple[str, Source] | None = None,
    inliers: tuple[str, Source] | None = None,
    outliers: Mapping[str, Source] | None = None,
    watch: Watcher = unwatched,
) -> str:
    """A verdict on `data`, and the detector's record on known `inliers` and `outliers`."""

    def judge(name: str, source: Source) -> Judged:
        scored = detector.score(source, watch, f"score {Path(name).name}")
        return Judged(name, source, scored, detector.p_values(scored))

    new, normal = (judge(*named) if named else None for named in (data, inliers))
    known = [judge(*named) for named in (outliers or {}).items()]
    judged = [own for own in (new, normal, *known) if own is not None]
    calibration = detector.calibration()
    scores = {"calibration": calibration} | {
        own.name: own.scores for own in judged if len(own.scores)
    }
    checked = next((own for own in (normal, new) if own and len(own.scores)), None)

    context: dict[str, Any] = {
        "spec": detector.spec,
        "noun": "images" if len(detector.spec.input.shape) == 3 else "rows",
        "calibration_items": len(calibration),
        "verdicts": [_verdict(detector, own) for own in judged],
        "shown": [(own.name, _most_unusual(detector, own)) for own in ([new] if new else known)],
        "suspects": _suspects(detector),
        "histogram": data_url(plots.histograms(scores, detector.threshold())),
        "checked": checked and checked.name,
        "calibration": data_url(
            plots.calibration(checked and checked.p_values[checked.p_values > 0], len(calibration))
        ),
        "architectures": _architectures(detector),
    }
    if known:
        usual = (
            normal.scored.readable()
            if normal
            else {name: detector.calibration(name) for name in detector.spec.calibration}
        )
        context["metrics"] = evaluate(usual, {own.name: own.scored.readable() for own in known})
        context["curves"] = data_url(
            plots.roc_and_pr(usual["default"], {own.name: own.scores for own in known})
        )
        context["against"] = normal.name if normal else "the calibration items"
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template("page.html.jinja").render(context)


def _verdict(detector: FittedDetector, judged: Judged) -> dict[str, Any]:
    count, normal = len(judged.scores), len(detector.calibration())
    rank = conformal.rank(normal, detector.spec.false_alarm_rate)
    by_chance = scipy.stats.betabinom(max(1, count), rank, normal + 1 - rank)
    errors = list(judged.scored.errors.items())
    return {
        "name": judged.name,
        "count": count,
        "flagged": int((judged.scores > detector.threshold()).sum()),
        "expected": by_chance.mean(),
        "at_most": int(by_chance.ppf(0.99)),
        "unreadable_count": len(errors),
        "unreadable": [(judged.source.names[i], cause) for i, cause in errors[:_MAX_UNREADABLE]],
    }


def _most_unusual(detector: FittedDetector, judged: Judged) -> list[dict[str, Any]]:
    ranked = np.argsort(-judged.scored.scores["default"], kind="stable")
    top = ranked[len(judged.scored.errors) :][:MAX_SHOWN]  # unreadable items rank first
    if not len(top):
        return []
    explanation = detector.explain(judged.source.subset(top))
    cards = []
    for position, index in enumerate(top):
        card = {
            "name": judged.source.names[index],
            "p": judged.p_values[index],
            "flagged": judged.scored.scores["default"][index] > detector.threshold(),
            "nearest": [{"name": name} for name in explanation.nearest[position]],
        }
        if explanation.heat is not None:
            image = as_image(judged.source.read([index], detector.spec.input.shape).values[0])
            card["image"] = data_url(image)
            card["heat"] = data_url(with_heat(image, explanation.heat[position]))
            for near, i in zip(card["nearest"], explanation.nearest_indices[position], strict=True):
                near["image"] = data_url(as_image(detector.gallery.references[i]))
        cards.append(card)
    return cards


def _suspects(detector: FittedDetector) -> list[dict[str, Any]]:
    thumbnails = detector.gallery.suspects
    return [
        {"name": name, "image": data_url(as_image(thumbnails[i])) if len(thumbnails) else None}
        for i, name in enumerate(detector.spec.suspects)
    ]


def _architectures(detector: FittedDetector) -> dict[str, list[str]]:
    pictures: dict[str, list[str]] = {}
    for view, spec in detector.spec.ensembles.items():
        if probabilities := ArchitectureDistribution.from_json(spec.distribution).probabilities:
            figures = (probability_map(probabilities), likeliest_cells(probabilities))
            pictures[view] = [data_url(figure) for figure in figures if figure is not None]
    if inspection := detector.spec.inspection:
        probabilities = ArchitectureDistribution.from_json(inspection.distribution).probabilities
        pictures[PHOTO] = [data_url(choice_bars(probabilities))]
    return pictures
