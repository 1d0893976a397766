"""Which normal items' scores a detector takes its p-values from, and what is told about them."""

import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..data.repeats import Repeats, key_of
from ..data.source import Source
from ..errors import NadsError
from ..progress import Watcher, unwatched
from . import conformal
from .fitted import FittedDetector
from .gallery import Gallery
from .scoring import Scored
from .spec import now

log = logging.getLogger(__name__)

_FAR = 5  # times the span of the middle half of the scores, above its top
_MAX_NAMED = 10
_QUANTILES = 999
_PRIOR_SPREAD, _PRIOR_ITEMS = 0.2, 2  # what is assumed of the scores' spread, as a share of them


def calibrate(
    detector: FittedDetector,
    scored: Scored,
    score_again: Callable[[FittedDetector], Scored] | None,
    add: bool = False,
) -> None:
    """Take the detector's p-values from the items of `scored`, or `add` those to its own.

    One that computes in bfloat16 or int8 also needs those items' scores in float32, for an export
    or another machine, and gets them by `score_again`.
    """
    spec, exact = detector.spec, None
    if spec.input.precision != "float32" and score_again:
        exact = score_again(detector.in_float32()).readable()
    new = {
        "calibration": scored.readable(),
        "heat_calibration": scored.readable(scored.heat_figures),
        "float32_calibration": exact,
    }
    changes: dict[str, dict[str, list[float]] | None] = {}
    for field, columns in new.items():
        old = getattr(spec, field) if add else {name: [] for name in columns or ()}
        if columns is None or old is None:
            changes[field] = None
        else:
            changes[field] = {name: sorted(old[name] + columns[name].tolist()) for name in old}
    detector.spec = spec.model_copy(update=changes)


def estimated(scores: np.ndarray, rate: float) -> np.ndarray:
    """Calibration scores. Too few for `rate` give way to quantiles of a law fitted to them.

    The law is Student's predictive one, so the fewer the scores, the higher the threshold.
    """
    import scipy.stats  # takes a second, which `nads calibrate` does without

    count, mean = len(scores), scores.mean()
    if count >= conformal.items_needed(rate):
        return scores
    freedom = count - 1 + _PRIOR_ITEMS
    squares = np.square(scores - mean).sum() + _PRIOR_ITEMS * (_PRIOR_SPREAD * mean) ** 2
    law = scipy.stats.t(freedom, mean, math.sqrt(max(1e-6, squares) / freedom * (1 + 1 / count)))
    points = max(_QUANTILES, conformal.items_needed(rate))
    return law.ppf(np.arange(1, points + 1) / (points + 1))


def recalibrate(
    detector: FittedDetector,
    source: Source,
    rate: float | None = None,
    add: bool = False,
    watch: Watcher = unwatched,
) -> tuple[str, Source]:
    """Take the p-values from new normal items, or `add` those.

    Gives what changed, in words, and the items that were taken.
    """
    spec, before = detector.spec, detector.calibration()
    rate = spec.false_alarm_rate if rate is None else rate
    if add and spec.estimate:
        raise NadsError("This detector's threshold is an estimate, so there is nothing to add to.")
    source, keys = _fresh(detector, source, spec.calibration_keys * add)
    conformal.threshold(np.zeros(len(keys) + len(before) * add), rate)  # refuses too few

    scored = detector.score(source, watch, embeddings=not spec.seen)
    if not spec.seen and detector.gallery:
        _warn_of_references(detector.gallery, scored, source)
    warn_of_far_items(scored, source.names)
    old_threshold = detector.threshold()
    calibrate(detector, scored, lambda other: other.score(source), add)
    calibrated = {"calibration_keys": spec.calibration_keys * add + keys, "calibrated": now()}
    changes = {**calibrated, "false_alarm_rate": rate, "estimate": None}
    detector.spec = detector.spec.model_copy(update=changes)
    scores, threshold = scored.readable()["default"], detector.threshold()
    earlier = "an estimate" if spec.estimate else f"{len(before):,}"
    told = (
        f"Calibrated on {len(detector.calibration()):,} items, in place of {earlier}. The "
        f"threshold for {100 * rate:g}% false alarms is {threshold:.4g}; it was "
        f"{old_threshold:.4g} for {100 * spec.false_alarm_rate:g}%, which flagged "
        f"{(scores > old_threshold).sum():,} of the {len(scores):,} new items."
    )
    if not add and not spec.estimate:
        told += f" The new one flags {(before > threshold).mean():.0%} of the earlier items."
    return told, source.as_read(spec.input.reading)


def _fresh(detector: FittedDetector, source: Source, held: list[int]) -> tuple[Source, list[int]]:
    """The items that the detector has not seen, with their copies as `fit` counts them."""
    contents = {}
    read = detector.spec.input.digests(source.as_read(detector.spec.input.reading))
    for index, content in enumerate(read):
        if isinstance(content, NadsError):
            log.warning(f"Cannot read {source.names[index]}: {content}")
        else:
            contents[index] = content
    repeats = Repeats(contents)
    units = repeats.units
    for keys, what in ((detector.spec.seen, "learned from"), (held, "is calibrated on")):
        known = set(keys)
        old = {u for u in units if key_of(contents[u]) in known and u not in repeats.common}
        cause = f"the detector {what} them already, such as {source.names[min(old, default=0)]}"
        if units and len(old) == len(units):
            raise NadsError(f"None of the items is new: {cause}. Give items that it never saw.")
        if old:
            log.warning(f"Left out {len(old):,} items: {cause}.")
        units = [unit for unit in units if unit not in old]
    if not units:
        raise NadsError("None of the items can be read.")
    return source.subset(repeats.weighted(units)), [key_of(contents[unit]) for unit in units]


def _warn_of_references(gallery: Gallery, scored: Scored, source: Source) -> None:
    """Where the training items' keys are not known, their embeddings give them away."""
    references = gallery.embeddings.double()
    distances = torch.cdist(scored.embeddings.double(), references).amin(1)
    seen = (distances < 1e-3 * references.std(0).norm()).nonzero()[:, 0].tolist()
    if seen:
        log.warning(
            f"{len(seen):,} of these items seem to be ones that the detector learned from, such as "
            f"{source.names[seen[0]]}. With them, it will raise more false alarms than it says."
        )


def warn_of_far_items(scored: Scored, all_names: Sequence[str]) -> None:
    scores = scored.readable()["default"]
    names = np.delete(np.array(all_names, object), list(scored.errors))
    low, high = np.quantile(scores, [0.25, 0.75])
    far = np.flatnonzero(scores > high + _FAR * (high - low))
    if len(far) and len(far) <= max(2, len(scores) / 10):
        worst = far[np.argsort(-scores[far])][:_MAX_NAMED]
        log.warning(
            f"{len(far)} of the {len(scores):,} calibration items score far above the rest: "
            f"{', '.join(names[worst])}. If they are not good, they raise the threshold and hide "
            "defects: leave them out with --exclude."
        )
