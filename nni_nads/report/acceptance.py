"""The acceptance page, which shows missed defects and false alarms on a labelled test set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.groups import groups_of
from ..data.layouts import KnownItems, Marked
from ..data.pixels import as_pil
from ..data.repeats import Repeats, key_of
from ..data.source import Source
from ..detection.fitted import FittedDetector
from ..detection.gallery import picture
from ..detection.record import Errors, Record, true_mask
from ..errors import NadsError
from ..evaluation.metrics import Share
from ..figures import plots
from ..figures.pictures import data_url, overlay
from .rates import by_chance, digits_apart, offered_rates
from .templates import filled

MAX_ITEMS = 20_000  # each is compared with every other of its set
_PICTURED, _NAMED = 24, 500  # the most escapes, and the most rejects, that are shown so
_SIDE = 900  # pixels


class Part(NamedTuple):
    score: float
    name: str
    kind: str  # of defect; empty for a good part
    among: Marked
    position: int


class Sample(NamedTuple):
    """The test items of one class: the good parts, or those with one kind of defect."""

    parts: list[Part]
    unreadable: list[tuple[str, str]]  # names and causes
    different: int  # the number of parts, with near duplicates counted once
    known: int  # how many of them the detector was fitted or calibrated on


def check_size(known: KnownItems) -> None:
    if (count := sum(map(len, known.sources))) > MAX_ITEMS:
        raise NadsError(f"An acceptance page takes {MAX_ITEMS:,} items, not {count:,}.")


def render(
    detector: FittedDetector,
    name: str,
    data: str,
    known: KnownItems,
    record: Record,
    rate: float | None = None,
) -> str:
    """Return the page's HTML for `record`, the detector's results on the test set `known`.

    `name` and `data` are the paths of the detector and of the test set, as the page shows them.
    """
    rate = detector.spec.false_alarm_rate if rate is None else rate
    threshold, good = detector.threshold(rate=rate), record.inliers["default"]
    by_kind = {kind: scores["default"] for kind, scores in record.outliers.items()}
    bad = np.concatenate(list(by_kind.values()))
    normal = _sample(detector, "", Marked(known.good, {}), good, record.unreadable_inliers)
    defective = [
        _sample(detector, kind, known.bad[kind], scores, record.unreadable_outliers[kind])
        for kind, scores in by_kind.items()
    ]

    def outcome(rate: float) -> dict[str, Any]:
        limit = detector.threshold(rate=rate)
        shares = {"rejects": Share.of(good > limit), "escapes": Share.of(bad <= limit)}
        return {"rate": rate, "threshold": limit} | shares

    chosen = outcome(rate)
    escaped = [part for sample in defective for part in sample.parts if part.score <= threshold]
    rejected = [part for part in normal.parts if part.score > threshold]
    context = chosen | {
        "data": data,
        "kinds": {kind: Share.of(scores <= threshold) for kind, scores in by_kind.items()},
        "outcomes": list(map(outcome, offered_rates(detector, rate))),
        "by_chance": by_chance(detector, rate, len(good)),
        "lowest_defect": bad.min(),
        "rejects_for_all": Share.of(good >= bad.min()),
        "normal": normal,
        "defective": defective,
        "escaped": _shown(detector, sorted(escaped, key=lambda part: part.score)),
        "rejected": _shown(detector, sorted(rejected, key=lambda part: -part.score)),
        "score_digits": digits_apart([*good, *bad], [threshold], 4),
        "plot": data_url(plots.trade_off(good, bad, chosen["rejects"], chosen["escapes"])),
    }
    return filled("acceptance.html.jinja", detector, name, context)


def _sample(
    detector: FittedDetector, kind: str, items: Marked, scores: np.ndarray, errors: Errors
) -> Sample:
    spec, names = detector.spec, items.source.names
    readable = [index for index in range(len(names)) if index not in errors]
    parts = [Part(s, names[i], kind, items, i) for i, s in zip(readable, scores, strict=True)]
    read = enumerate(spec.input.summaries(items.source.subset(readable)))
    found = {index: summary for index, summary in read if not isinstance(summary, NadsError)}
    repeats = Repeats({index: summary.content for index, summary in found.items()})
    prefix = f"{kind}: " if kind else ""
    keys = {*spec.seen, *spec.calibration_keys}
    return Sample(
        parts,
        unreadable=[(prefix + names[index], cause) for index, cause in errors.items()],
        different=len(set(groups_of(repeats, found).values())),
        known=sum(key_of(found[i].content) in keys for i in found.keys() - repeats.common),
    )


def _shown(detector: FittedDetector, parts: Sequence[Part]) -> dict[str, Any]:
    """Split the parts into those that the page pictures, names, and only counts."""
    pictured = parts[:_PICTURED] if len(detector.spec.input.shape) == 3 else []
    masks = [part.among.masks.get(part.name, ()) for part in pictured]
    images = [
        _image(detector.as_shown(part.among.source), part.position, paths)
        for part, paths in zip(pictured, masks, strict=True)
    ]
    return {
        "pictured": list(zip(pictured, images, strict=True)),
        "has_outlines": any(masks),
        "named": parts[len(pictured) : _NAMED],
        "more": len(parts[_NAMED:]),
    }


def _image(source: Source, index: int, masks: Sequence[Path]) -> str:
    pixels = source.whole(index)
    if masks:  # shrunk first, or the outline would thin away
        (small := as_pil(pixels)).thumbnail((_SIDE, _SIDE))
        truth = true_mask(masks, (small.height, small.width))
        pixels = np.asarray(overlay(np.atleast_3d(np.asarray(small)), np.zeros(truth.shape), truth))
    return data_url(picture(pixels, _SIDE))
