"""The report, a single HTML file with verdicts, pictures and plots that works offline."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from ..common.progress import Watcher, unwatched
from ..data.source import Source
from ..detection.fitted import FittedDetector
from ..errors import NadsError
from ..evaluation.metrics import evaluate
from ..figures import plots
from ..figures.architecture import likeliest_cells, probability_map
from ..figures.pictures import OUTLINE, SCALE, TINTS, data_url
from ..search.distribution import ArchitectureDistribution
from .items import HEAT_REACH, Item, items_of, pictures_of, suspects_of
from .rates import by_chance, digits_apart, offered_rates
from .templates import filled

MAX_ITEMS = 100_000
_CARDS_AT_ONCE, _MOST_CARDS_UNASKED = 24, 240
_SCRIPTS = ("state", "marks", "pictures", "cards", "viewer", "table", "page")


class ScoredSet(NamedTuple):
    name: str
    items: list[Item]

    @property
    def readable(self) -> list[Item]:
        return [item for item in self.items if item.verdict.error is None]

    def scores(self, name: str = "default") -> np.ndarray:
        return np.array([item.verdict.scores[name] for item in self.readable])


def render(
    detector: FittedDetector,
    name: str,
    data: tuple[str, Source] | None = None,
    inliers: tuple[str, Source] | None = None,
    outliers: Mapping[str, Source] | None = None,
    rate: float | None = None,
    watch: Watcher = unwatched,
) -> str:
    """Return the report's HTML: verdicts on `data`, and metrics on `inliers` and `outliers`."""
    rate = detector.spec.false_alarm_rate if rate is None else rate
    detector.threshold(rate=rate)  # refuses too low a rate before the work
    sets = [*filter(None, [data, inliers]), *(outliers or {}).items()]
    if (count := sum(len(source) for _, source in sets)) > MAX_ITEMS:
        raise NadsError(f"A report holds {MAX_ITEMS:,} items, not {count:,}. Use `nads score`.")
    judged = [ScoredSet(label, items_of(detector, label, source, watch)) for label, source in sets]
    new, normal = judged[0] if data else None, judged[bool(data)] if inliers else None
    known = judged[len(judged) - len(outliers or ()) :]
    rows = [(number, item) for number, found in enumerate(judged) for item in found.items]
    rows.sort(key=lambda row: -row[1].verdict.scores["default"])
    ranked = [item for _, item in rows]

    rates = offered_rates(detector, rate)
    thresholds = [detector.threshold(rate=offered) for offered in rates]
    scores = {"calibration": detector.calibration()}
    histogram = plots.histograms(scores | {s.name: s.scores() for s in judged if s.readable})
    checked = next((found for found in (normal, new) if found and found.readable), None)
    p_values = np.array([item.verdict.p_value for item in checked.readable]) if checked else None
    readable = [item for item in ranked if not item.verdict.error]
    flagged = sum(item.verdict.score > thresholds[rates.index(rate)] for item in readable)
    cards = readable[: max(_CARDS_AT_ONCE, min(flagged, _MOST_CARDS_UNASKED))]
    script, are_images = _script(), len(detector.spec.input.shape) == 3
    context: dict[str, Any] = {
        "gallery": detector.gallery,
        "has_heat": detector.has_heat,
        "rates": rates,
        "shown": rates.index(rate),
        "thresholds": thresholds,
        "score_digits": digits_apart(
            [item.verdict.scores["default"] for item in ranked], thresholds, 4
        ),
        "p_digits": digits_apart([item.verdict.p_value for item in ranked], rates, 3),
        "verdicts": [_banner(detector, s, rates, s is new or s is normal) for s in judged],
        "flagged": flagged,
        "rows": rows,
        "can_mark": any(item.digest for item in ranked),
        "cards": [(item, item.picture() if are_images else None) for item in cards],
        "suspects": (suspects := list(suspects_of(detector))),
        "lines": plots.places_of(histogram, thresholds),
        "histogram": data_url(histogram),
        "checked": checked and checked.name,
        "calibration": data_url(plots.calibration(p_values, sum(detector.thresholds.groups))),
        "searches": dict(_searches(detector)),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "data": pictures_of(detector, ranked, watch)
        | {
            "id": _page_key(detector, ranked),
            "suspects": [suspect | {"image": None} for suspect in suspects],
        }
        | {"thresholds": thresholds, "heats": _heat_thresholds(detector, rates)}
        | {"kinds": detector.scorer.kind_count, "cardsAtOnce": _CARDS_AT_ONCE}
        | {"mostCardsUnasked": _MOST_CARDS_UNASKED}
        | {"reach": HEAT_REACH, "scale": SCALE, "tints": TINTS, "outline": OUTLINE},
    }
    if known:
        context |= _metrics(detector, normal, known, rates)
    return filled("page.html.jinja", detector, name, context)


def _searches(detector: FittedDetector) -> Iterator[tuple[str, list[str | None]]]:
    """Yield the name of each searched ensemble of flows, with the two pictures of its search."""
    for name, flows in detector.spec.flows.items():
        if probabilities := ArchitectureDistribution.from_json(flows.distribution).probabilities:
            figures = probability_map(probabilities), likeliest_cells(probabilities)
            yield name, [data_url(figure) if figure else None for figure in figures]


def _script() -> str:
    parts = (files(__package__) / "script" / f"{name}.js" for name in _SCRIPTS)
    return "\n".join(['"use strict";', *(part.read_text(encoding="utf-8") for part in parts)])


def _page_key(detector: FittedDetector, items: Sequence[Item]) -> str:
    """Return a key of the detector and the photos, by which a browser knows the page again."""
    photos = sorted({(str(item.path), item.digest) for item in items if item.digest})
    spec = detector.spec
    return hashlib.sha256(ascii((spec.fitted, spec.updates, photos)).encode()).hexdigest()[:16]


def _heat_thresholds(detector: FittedDetector, rates: Sequence[float]) -> list[float]:
    """Return the heat's threshold at each rate, relative to that at the detector's own rate."""
    if not detector.has_heat:
        return []
    return [detector.heat_threshold(rate) / detector.heat_threshold() for rate in rates]


def _banner(
    detector: FittedDetector, judged: ScoredSet, rates: Sequence[float], may_drift: bool
) -> dict[str, Any]:
    """Return the counts for a set's banner: flagged and expected at each rate, and unreadable."""
    scores, count = judged.scores(), detector.drift_count()
    for item in judged.readable:
        count.add(item.verdict.is_drifted, item.verdict.is_alarm, item.verdict.fault)
    return {
        "name": judged.name,
        "count": len(scores),
        "flagged": [int((scores > detector.threshold(rate=rate)).sum()) for rate in rates],
        "by_chance": [by_chance(detector, rate, len(scores)) for rate in rates],
        "above_all": int((scores > detector.calibration().max()).sum()),
        "drift": may_drift and count.drift.advice,  # known outliers are meant to differ
        "unreadable": [item for item in judged.items if item.verdict.error],
    }


def _metrics(
    detector: FittedDetector,
    normal: ScoredSet | None,
    known: list[ScoredSet],
    rates: Sequence[float],
) -> dict[str, Any]:
    names = list(detector.spec.calibration)
    good = {
        score: normal.scores(score) if normal else detector.calibration(score) for score in names
    }
    bad = {found.name: {score: found.scores(score) for score in names} for found in known}
    metrics = evaluate(good, bad)
    recalls = {
        (name, score): [(values > detector.threshold(score, rate)).mean() for rate in rates]
        for name, scores in bad.items()
        for score, values in scores.items()
    }
    curves = plots.roc_and_pr(good["default"], {name: bad[name]["default"] for name in bad})
    return {
        "metrics": metrics,
        "recalls": recalls,
        "curves": data_url(curves),
        "against": normal.name if normal else "the calibration items",
    }
