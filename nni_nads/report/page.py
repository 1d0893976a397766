"""The report: one HTML file that needs nothing beside it."""

import base64
import hashlib
import math
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import scipy.stats

from ..data.source import Source
from ..detection.drift import DriftCount
from ..detection.fitted import FittedDetector
from ..detection.spec import now
from ..detection.summary import summary
from ..errors import NadsError
from ..evaluation.record import at_thresholds
from ..progress import Watcher, unwatched
from . import plots
from .choices import chosen
from .items import HEAT_REACH, Item, items_of, pictures_of, suspects_of
from .pictures import OUTLINE, SCALE, TINTS, data_url

MAX_ITEMS = 100_000
_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
_MAX_UNREADABLE = 20  # in the banner; the table has all


class Judged(NamedTuple):
    name: str
    items: list[Item]

    @property
    def readable(self) -> list[Item]:
        return [item for item in self.items if item.error is None]

    def scores(self, name: str = "default") -> np.ndarray:
        return np.array([item.scores[name] for item in self.readable])


def render(
    detector: FittedDetector,
    name: str,
    data: tuple[str, Source] | None = None,
    inliers: tuple[str, Source] | None = None,
    outliers: Mapping[str, Source] | None = None,
    rate: float | None = None,
    watch: Watcher = unwatched,
) -> str:
    """A verdict on `data`, and the record on known `inliers` and `outliers`."""
    rate = detector.spec.false_alarm_rate if rate is None else rate
    threshold, calibration = detector.threshold(rate=rate), detector.calibration()
    sets = [*filter(None, [data, inliers]), *(outliers or {}).items()]
    if (count := sum(len(source) for _, source in sets)) > MAX_ITEMS:
        raise NadsError(f"A report holds {MAX_ITEMS:,} items, not {count:,}. Use `nads score`.")
    judged = [Judged(own, items_of(detector, own, source, watch)) for own, source in sets]
    new, normal = judged[0] if data else None, judged[bool(data)] if inliers else None
    known = judged[len(judged) - len(outliers or ()) :]
    rows = [(number, item) for number, own in enumerate(judged) for item in own.items]
    rows.sort(key=lambda row: -row[1].scores["default"])

    scores = {"calibration": calibration} | {o.name: o.scores() for o in judged if o.readable}
    checked = next((own for own in (normal, new) if own and own.readable), None)
    p_values = np.array([item.p_value for item in checked.readable]) if checked else None
    rates = _rates(detector, rate, judged)
    script = files(__package__).joinpath("page.js").read_text(encoding="utf-8")
    context: dict[str, Any] = {
        "name": str(Path(name).absolute()),
        "date": now(),
        "facts": summary(detector.spec),
        "spec": detector.spec,
        "gallery": detector.gallery,
        "noun": "images" if len(detector.spec.input.shape) == 3 else "rows",
        "has_heat": detector.has_heat,
        "rates": rates,
        "shown_rate": next(own for own in rates if own["rate"] == rate),
        "verdicts": [_verdict(detector, own, threshold) for own in judged],
        "rows": rows,
        "histogram": data_url(plots.histograms(scores, threshold)),
        "checked": checked and checked.name,
        "calibration": data_url(plots.calibration(p_values, sum(detector.thresholds.groups))),
        "chosen": list(chosen(detector.spec)),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "data": pictures_of(detector, [item for _, item in rows], watch)
        | {"suspects": list(suspects_of(detector)), "rates": rates, "reach": HEAT_REACH}
        | {"kinds": detector.scorer.kind_count}
        | {"scale": SCALE, "tints": TINTS, "outline": OUTLINE},
    }
    if known:
        names = list(detector.spec.calibration)
        good = {s: normal.scores(s) if normal else detector.calibration(s) for s in names}
        bad = {own.name: {score: own.scores(score) for score in names} for own in known}
        context["metrics"] = at_thresholds(detector, good, bad, rate)
        curves = plots.roc_and_pr(good["default"], {k: v["default"] for k, v in bad.items()})
        context["curves"] = data_url(curves)
        context["against"] = normal.name if normal else "the calibration items"
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template("page.html.jinja").render(context)


def _rates(detector: FittedDetector, rate: float, judged: list[Judged]) -> list[dict[str, Any]]:
    """Those that the reader may choose, each with all that changes with it."""
    count, least = sum(detector.thresholds.groups), detector.thresholds.lowest_rate
    lowest = math.ceil(1000 * least - 1e-9) / 1000
    offered = {rate, detector.spec.false_alarm_rate, lowest, *_RATES}
    rates = []
    for own in sorted(r for r in offered if least * (1 - 1e-9) <= r < 1):
        rank = (detector.calibration() >= detector.threshold(rate=own)).sum()
        rank *= (count + 1) / (len(detector.calibration()) + 1)
        laws = [
            scipy.stats.betabinom(max(1, len(j.readable)), rank, count + 1 - rank) for j in judged
        ]
        heat = detector.heat_threshold(own) / detector.heat_threshold() if detector.has_heat else 1
        rates.append(
            {
                "rate": own,
                "threshold": detector.threshold(rate=own),
                "heat": heat,
                "expected": [f"{law.mean():.1f}" for law in laws],
                "at_most": [int(law.ppf(0.99)) for law in laws],
            }
        )
    return rates


def _verdict(detector: FittedDetector, judged: Judged, threshold: float) -> dict[str, Any]:
    scores, unreadable = judged.scores(), [item for item in judged.items if item.error]
    count = DriftCount(detector.spec)
    for item in judged.readable:
        count.add(*item.drift)
    return {
        "name": judged.name,
        "count": len(scores),
        "flagged": int((scores > threshold).sum()),
        "above_all": int((scores > detector.calibration().max()).sum()),
        "drift": count.drift.advice,
        "unreadable_count": len(unreadable),
        "unreadable": unreadable[:_MAX_UNREADABLE],
    }
