"""What `nads score` writes: verdicts as CSV or JSON, masks and overlays."""

import csv
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TextIO

import numpy as np
from PIL import Image

from ..data.source import Source
from ..detection import conformal
from ..detection.drift import Drift, drift_of
from ..detection.findings import Finding, findings
from ..detection.fitted import FittedDetector
from ..errors import NadsError
from ..files import write_bytes
from ..progress import Watcher, unwatched
from .pictures import overlay, png

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", " ")


@dataclass
class Verdicts:
    source: Source
    scores: np.ndarray
    p_values: np.ndarray
    flags: np.ndarray
    errors: dict[int, str]
    boxes: dict[int, list[list[int]]]
    threshold: float | None  # None under a false discovery rate
    drift: Drift

    def write_csv(self, file: TextIO) -> None:
        writer = csv.writer(file)
        writer.writerow(["item", "score", "p_value", "outlier"])
        rows = zip(self.source.names, self.scores, self.p_values, self.flags, strict=True)
        for name, score, p, flag in rows:
            # A spreadsheet would run "=..." as a formula; "./=..." is text, and the same path.
            text = f"./{name}" if name.startswith(_FORMULA_STARTS) else name
            printable = text.encode(errors="backslashreplace").decode()
            writer.writerow([printable, f"{score:.8g}", f"{p:.6g}", int(flag)])

    def write_json(self, file: TextIO) -> None:
        items = [
            {
                "item": name,
                "score": float(self.scores[k]) if math.isfinite(self.scores[k]) else None,
                "p_value": float(self.p_values[k]),
                "outlier": bool(self.flags[k]),
                "boxes": self.boxes.get(k, []),
                "error": self.errors.get(k),
            }
            for k, name in enumerate(self.source.names)
        ]
        whole = {"threshold": self.threshold, "flagged": int(self.flags.sum())}
        print(json.dumps(whole | {"drift": self.drift._asdict(), "items": items}), file=file)


def judge(
    detector: FittedDetector,
    source: Source,
    score: str = "default",
    rate: float | None = None,
    discovery_rate: float | None = None,
    masks: Path | None = None,
    overlays: Path | None = None,
    with_boxes: bool = False,
    watch: Watcher = unwatched,
) -> Verdicts:
    threshold = detector.threshold(score, rate)
    if (masks or overlays) and not detector.has_heat:
        raise NadsError("This detector has no heat, so it gives no masks or overlays.")
    marks = _Marks(detector.as_shown(source), masks, overlays)
    errors: dict[int, str] = {}
    is_marked = bool(masks or overlays or with_boxes) and detector.has_heat
    if is_marked and discovery_rate is None:
        count = len(source)
        columns = {name: np.empty(count) for name in (score, "default", "background", "hottest")}
        for found in findings(detector, source, watch, score=score, rate=rate):
            for name, column in columns.items():
                column[found.index] = (found.scores | found.heat_figures)[name]
            errors |= {found.index: found.error} if found.error else {}
            marks.add(found)
    else:
        scored = detector.score(source, watch)
        columns, errors = scored.scores | scored.heat_figures, scored.errors

    p_values = conformal.p_values(columns[score], detector.calibration(score))
    flags = columns[score] > threshold
    if discovery_rate is not None:
        flags = conformal.discoveries(p_values, discovery_rate)
        # These verdicts depend on all items, so the marks take a second pass.
        for found in findings(detector, source, watch, "marks") if is_marked else ():
            marks.add(replace(found, outlier=bool(flags[found.index])))
    readable = {name: np.delete(column, list(errors)) for name, column in columns.items()}
    alarms = readable["default"] > detector.threshold()
    drift = drift_of(detector.spec, readable["default"], alarms, readable)
    limit = threshold if discovery_rate is None else None
    return Verdicts(source, columns[score], p_values, flags, errors, marks.boxes, limit, drift)


class _Marks:
    """Keeps each finding's boxes, and writes its pictures under the photo's own name."""

    def __init__(self, source: Source, masks: Path | None, overlays: Path | None) -> None:
        self.source, self.masks, self.overlays = source, masks, overlays
        self.boxes: dict[int, list[list[int]]] = {}
        self.stems: set[str] = set()

    def add(self, found: Finding) -> None:
        if found.error:
            return
        if found.outlier:
            self.boxes[found.index] = found.boxes.tolist()
        if not (self.masks or self.overlays):
            return
        name = self.source.names[found.index]
        stem = str(PurePosixPath(name).with_suffix(""))
        stem = name if stem in self.stems else stem  # a.png beside a.jpg
        self.stems.add(stem)
        if self.masks:
            mask = Image.fromarray(found.mask.astype(np.uint8) * 255)
            write_bytes(self.masks / f"{stem}_mask.png", png(mask))
        if self.overlays:
            photo = self.source.whole(found.index)
            picture = overlay(photo, found.heat / found.heat_threshold, found.mask)
            write_bytes(self.overlays / f"{stem}_overlay.png", png(picture))
