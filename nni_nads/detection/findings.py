"""What a detector finds in each item: its verdict, and where on the photo the cause lies."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..data.masks import region_at
from ..data.source import Source
from ..extractors.tiling import Size
from ..progress import Progress, Watcher, unwatched
from .drift import is_drifted
from .fitted import FittedDetector
from .frames import AS_A_WHOLE, OF_THE_CAMERA
from .heat import resampled

log = logging.getLogger(__name__)

_MASK_LEVEL = 0.6  # of the way from the background to the photo's hottest place
_GLOW = 0.1  # likewise; a glaring defect warms all of its photo nearly so much


@dataclass
class Finding:
    index: int
    scores: dict[str, float]  # by name; higher is more unusual, and unreadable is infinite
    p_value: float
    outlier: bool
    error: str | None
    embedding: Tensor
    kind: int  # counted from 1
    fault: str | None  # of its frame as a whole, flagged or not
    is_drifted: bool
    is_alarm: bool  # by the `default` score at the detector's own rate, as drift is judged
    grid: Tensor | None  # the heat as the detector gives it; None for rows and unreadable items
    heat_threshold: float  # which a good image passes anywhere only at the chosen rate
    typical_heat: tuple[float, float]  # of a good image: its background, and its hottest place
    source: Source  # that `index` is of
    seen_size: Size | None  # where the photo was read at the size that it was taken

    @cached_property
    def size(self) -> Size:
        if self.grid is None:
            return (0, 0)
        return self.seen_size or self.source.whole(self.index).shape[:2]

    @property
    def region(self) -> str | None:
        return self.source.reading.region

    @cached_property
    def heat(self) -> np.ndarray:
        """At the photo's own size."""
        return self.heat_at(self.size)

    def heat_at(self, size: Size) -> np.ndarray:
        if self.grid is None:
            return np.zeros(size, np.float32)
        heat = resampled(self.grid[None].float(), size)[0].numpy()
        return np.where(region_at(self.region, size), heat, heat.min()) if self.region else heat

    @cached_property
    def mask_threshold(self) -> float:
        """A defect's edge lies part of the way up its own peak, however high that is."""
        if self.grid is None or self.fault in OF_THE_CAMERA:
            return np.inf
        (background, hottest), peak = self.typical_heat, float(self.heat.max())
        if peak <= hottest:  # nothing stands out
            return np.inf
        lowest, highest = (background + k * (peak - background) for k in (_GLOW, _MASK_LEVEL))
        return max(lowest, min(self.heat_threshold, highest))

    @property
    def tinted_from(self) -> float:
        """The heat that a picture shows in yellow. Nothing in a mask goes without."""
        has_mask = self.outlier and self.mask_threshold < np.inf
        return self.mask_threshold if has_mask else self.heat_threshold

    @cached_property
    def mask(self) -> np.ndarray:
        """Empty unless the item is flagged, so a good one has a mask only at the chosen rate."""
        if not self.outlier or self.grid is None:
            return np.zeros(self.size, bool)
        mask = self.heat > self.mask_threshold
        return mask & region_at(self.region, self.size) if self.region else mask

    @property
    def cause(self) -> str | None:
        """Why a readable item is flagged, where no mask shows that by itself."""
        if not self.outlier or self.error:
            return None
        return self.fault or (
            AS_A_WHOLE if self.grid is not None and self.mask_threshold == np.inf else None
        )

    @property
    def boxes(self) -> np.ndarray:
        """Rows of left, top, right and bottom; the last two lie just outside."""
        from scipy import ndimage

        if not self.outlier or self.grid is None:
            return np.zeros((0, 4), int)
        parts = ndimage.find_objects(ndimage.label(self.mask, np.ones((3, 3)))[0])
        return np.array([[x.start, y.start, x.stop, y.stop] for y, x in parts], int).reshape(-1, 4)


class Inspection(NamedTuple):
    """One entry for each item. Rows of numbers have no heat, mask or boxes."""

    score: np.ndarray  # higher is more unusual
    p_value: np.ndarray
    outlier: np.ndarray  # of bool
    heat: np.ndarray | list[np.ndarray] | None  # a list, if the photos differ in size
    mask: np.ndarray | list[np.ndarray] | None
    boxes: list[np.ndarray] | None
    kind: np.ndarray  # counted from 1
    cause: list[str | None]


def findings(
    detector: FittedDetector,
    source: Source,
    watch: Watcher = unwatched,
    task: str = "score",
    score: str = "default",
    rate: float | None = None,
    span: range | None = None,
) -> Iterator[Finding]:
    """Of the items in `span`, or all. In one pass, and in memory that does not grow with them."""
    span = range(len(source)) if span is None else span
    if not span:
        return
    threshold, drifted = detector.threshold(score, rate), is_drifted(detector.thresholds)
    good = detector.spec.figures
    background, hottest = (float(np.median(good.get(k, 0.0))) for k in ("background", "hottest"))
    alarming = detector.threshold()
    hot = detector.heat_threshold(rate) if detector.has_heat else np.inf
    source = source.as_read(detector.spec.input.reading)
    # The last digits depend on the batch, so a part is scored in the batches of the whole.
    step = detector.spec.input.batch_size
    first, last = span.start // step * step, min(len(source), -(-span.stop // step) * step)
    for read in detector.batches(source.subset(range(first, last))):
        batch = read.indices
        errors = {index - batch.start: cause for index, cause in read.errors.items()}
        alone = read._replace(indices=range(len(batch)), errors=errors)
        scored = detector.score_batches(
            [alone], len(batch), unwatched, task, heat=True, embeddings=True
        )
        p_values = detector.p_values(scored.scores[score], score)
        for k, index in enumerate(range(first + batch.start, first + batch.stop)):
            if index not in span:
                continue
            if k in errors:
                log.warning(f"Cannot read {source.names[index]}: {errors[k]}")
            figures = {name: float(own[k]) for name, own in scored.figures.items()}
            has_drifted = drifted(default := scored.scores["default"][k], figures)
            yield Finding(
                index=index,
                scores={name: float(own[k]) for name, own in scored.scores.items()},
                p_value=float(p_values[k]),
                outlier=bool(scored.scores[score][k] > threshold),
                error=errors.get(k),
                embedding=scored.embeddings[k],
                kind=1 + int(scored.kinds[k]),
                fault=None
                if k in errors
                else detector.thresholds.frames.cause(figures, has_drifted),
                is_drifted=has_drifted,
                is_alarm=bool(default > alarming),
                grid=scored.heat[k] if scored.heat and k not in errors else None,
                heat_threshold=hot,
                typical_heat=(background, hottest),
                source=source,
                seen_size=read.size,
            )
        watch(Progress(task, min(first + batch.stop, span.stop) - span.start, len(span)))


def inspect(detector: FittedDetector, source: Source, rate: float | None = None) -> Inspection:
    found = list(findings(detector, source, rate=rate))
    columns = [(own.scores["default"], own.p_value, own.outlier) for own in found]
    score, p_value, outlier = map(np.array, zip(*columns, strict=True))
    kind, cause = np.array([own.kind for own in found]), [own.cause for own in found]
    if not detector.has_heat:
        return Inspection(score, p_value, outlier, None, None, None, kind, cause)
    joined = np.stack if len({own.size for own in found}) == 1 else list
    heat, mask = joined([own.heat for own in found]), joined([own.mask for own in found])
    return Inspection(
        score, p_value, outlier, heat, mask, [own.boxes for own in found], kind, cause
    )
