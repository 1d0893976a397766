"""A detector's record on known good and bad items, at the thresholds that it ships with."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.stats

from ..data.layouts import ALL, KnownItems, Marked
from ..data.masks import read_mask, stretched
from ..detection.findings import Finding, findings
from ..detection.fitted import FittedDetector
from ..detection.scoring import Scored
from ..progress import Watcher, unwatched
from .localisation import PixelCounts
from .metrics import Scores, evaluate

log = logging.getLogger(__name__)

Results = dict[str, dict[str, dict[str, float]]]  # outlier set -> score -> metric -> fraction


class Record(NamedTuple):
    results: Results
    inliers: Scores
    outliers: dict[str, Scores]


def record_of(
    detector: FittedDetector,
    known: KnownItems,
    watch: Watcher = unwatched,
    rate: float | None = None,
    good: Scored | None = None,  # if the caller has scored them already
) -> Record:
    has_masks = detector.has_heat and any(own.masks for own in known.bad.values())

    def measured(name: str, items: Marked, are_good: bool = False) -> tuple[Scores, PixelCounts]:
        task, counts = f"score {Path(name).name}", PixelCounts()
        if not has_masks:
            scored = good if are_good and good else detector.score(items.source, watch, task)
            return scored.readable(), counts
        rows = []
        for found in findings(detector, items.source, watch, task, rate=rate):
            if found.error is None:
                rows.append(found.scores)
                masks = items.masks.get(items.source.names[found.index])
                if masks or are_good:
                    truth = _truth(masks, found) if masks else None
                    counts.add(found.heat, truth)
                    if truth is not None and truth.any():
                        counts.overlaps.append(
                            (truth & found.mask).sum() / (truth | found.mask).sum()
                        )
        return {
            score: np.array([row[score] for row in rows]) for score in detector.scorer.terms
        }, counts

    inliers, good_pixels = measured("good", Marked(known.good, {}), are_good=True)
    outliers, pixels = {}, {}
    for name, items in known.bad.items():
        outliers[name], pixels[name] = measured(name, items)
        if items.masks and (unmarked := len(items.source) - len(items.masks)):
            log.warning(f"{unmarked} photos of {name} have no mask, and no part in pixel metrics.")
    sets = dict(outliers)
    if known.are_kinds:
        sets[ALL], pixels[ALL] = _joined(outliers.values()), sum(pixels.values(), PixelCounts())
    results = at_thresholds(detector, inliers, sets, rate)
    for name, counts in pixels.items():
        results[name]["default"] |= (good_pixels + counts).metrics()
    return Record(results, inliers, outliers)


def at_thresholds(
    detector: FittedDetector, inliers: Scores, outliers: Mapping[str, Scores], rate: float | None
) -> Results:
    """With each share's 95% interval (Clopper and Pearson)."""

    def flagged(name: str, scores: np.ndarray, threshold: float) -> dict[str, float]:
        test = scipy.stats.binomtest(int((scores > threshold).sum()), len(scores))
        low, high = test.proportion_ci()
        return {name: float(test.statistic), f"{name}_low": low, f"{name}_high": high}

    results = evaluate(inliers, outliers)
    for name, rows in results.items():
        for score, row in rows.items():
            threshold = detector.threshold(score, rate)
            row |= flagged("recall", outliers[name][score], threshold)
            row |= flagged("false_alarms", inliers[score], threshold)
    return results


def _truth(masks: Sequence[Path], found: Finding) -> np.ndarray:
    return np.any([stretched(read_mask(path), found.size) for path in masks], axis=0)


def _joined(sets: Iterable[Scores]) -> Scores:
    sets = list(sets)
    return {score: np.concatenate([own[score] for own in sets]) for score in sets[0]}
