"""The report's items: a row for each, and pictures of as many as the file has room for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.review import file_digest
from ..data.source import Source
from ..detection.findings import Finding, findings
from ..detection.fitted import FittedDetector
from ..detection.gallery import picture
from ..progress import Progress, Watcher
from .pictures import data_url, png

HEAT_REACH = 6.0  # heat is stored in 8 bits, from 0 to so many thresholds
_HEAT_SIDE = 96
_LARGE, _SMALL = 900, 200  # pixels a side
_BYTES_FOR_LARGE, _BYTES = 12_000_000, 20_000_000


@dataclass
class Item:
    """Without the finding's heat, which would fill the memory."""

    source: Source
    index: int
    scores: dict[str, float]
    kind: int
    drift: tuple[bool, bool, str | None]  # as `DriftCount` adds it
    cause: str | None  # if it is flagged, at whatever rate
    mask_level: float | None  # as a share of the heat's threshold
    p_value: float
    error: str | None
    heat: bytes
    nearest: int | None  # among the gallery's references
    digest: str | None  # of its file; only an item that has one can be marked

    @property
    def name(self) -> str:
        return self.source.names[self.index]

    @property
    def path(self) -> Path | None:
        return self.source.path(self.index)


def items_of(detector: FittedDetector, name: str, source: Source, watch: Watcher) -> list[Item]:
    shown, gallery = detector.as_shown(source), detector.gallery
    return [
        Item(
            source=shown,
            index=found.index,
            scores=found.scores,
            kind=found.kind,
            drift=(found.is_drifted, found.is_alarm, found.fault),
            cause=replace(found, outlier=True).cause,
            mask_level=level
            if math.isfinite(level := found.mask_threshold / found.heat_threshold)
            else None,
            p_value=found.p_value,
            error=found.error,
            heat=b"" if found.grid is None else _heat_file(found),
            nearest=gallery.nearest_unsuspected(found.embedding) if gallery else None,
            digest=None
            if found.error or not (path := source.path(found.index))
            else file_digest(path),
        )
        for found in findings(detector, source, watch, f"score {Path(name).name}")
    ]


def pictures_of(detector: FittedDetector, ranked: Sequence[Item], watch: Watcher) -> dict[str, Any]:
    """For the page's script. The most unusual items get large pictures, and the next small ones."""
    gallery = detector.gallery
    stored = gallery.pictures("references") if gallery else {}
    items: list[dict[str, Any]] = []
    references: dict[int, dict[str, str]] = {}
    size = 0
    for item in ranked:
        own: dict[str, Any] = {"score": None if item.error else item.scores["default"]}
        items.append(own)
        own |= {"cause": item.cause, "level": item.mask_level, "kind": item.kind}
        if item.digest:
            own |= {"path": str(item.path), "digest": item.digest}
        if item.error or size > _BYTES:
            continue
        own["nearest"] = item.nearest
        if gallery and item.nearest is not None and item.nearest not in references:
            image = data_url(stored[item.nearest]) if item.nearest in stored else ""
            references[item.nearest] = {
                "name": gallery.references[item.nearest],
                "image": image,
            }
            size += len(image)
        if len(detector.spec.input.shape) == 3:
            side = _LARGE if size < _BYTES_FOR_LARGE else _SMALL
            own["image"] = data_url(picture(item.source.whole(item.index), side))
            own["heat"] = (item.heat and data_url(item.heat)) or None
            size += len(own["image"]) + len(own["heat"] or "")
        watch(Progress("pictures", len(items), len(ranked)))
    watch(Progress("pictures", len(ranked), len(ranked)))
    return {"items": items, "references": references}


def thumbnail(item: Item) -> str:
    """For a reader without scripts."""
    return data_url(picture(item.source.whole(item.index), _SMALL))


def suspects_of(detector: FittedDetector) -> Iterable[dict[str, Any]]:
    if (gallery := detector.gallery) is None:
        return
    heat, images = gallery.tensors.get("suspect_heat"), gallery.pictures("suspects")
    for k in gallery.likeliest_suspects:
        own = None if heat is None else heat[k].float().numpy() / detector.heat_threshold()
        yield {
            "name": gallery.suspects[k],
            "score": gallery.suspect_scores[k] if gallery.suspect_scores else None,
            "image": data_url(images[k]) if k in images else None,
            "heat": None if own is None else data_url(_in_8_bits(own)),
        }


def _heat_file(found: Finding) -> bytes:
    height, width = (min(side, _HEAT_SIDE) for side in found.size)
    return _in_8_bits(found.heat_at((height, width)) / found.heat_threshold)


def _in_8_bits(shares: np.ndarray) -> bytes:
    return png(Image.fromarray((255 * shares / HEAT_REACH).round().clip(0, 255).astype(np.uint8)))
