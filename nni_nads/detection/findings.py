"""What a detector finds in each item: its verdict, and where on the photo the cause lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..data.batches import spans
from ..data.masks import region_at
from ..data.source import Source
from ..progress import Progress, Watcher, unwatched
from ..views.optics import Size
from .fitted import FittedDetector
from .inspector import on_grid

_AT_ONCE = 256  # items whose heat is held


@dataclass
class Finding:
    index: int
    scores: dict[str, float]  # by name; higher is more unusual, and unreadable is infinite
    p_value: float
    outlier: bool
    error: str | None
    embedding: Tensor
    heat_figures: dict[str, float]
    grid: Tensor | None  # the heat as the detector gives it; None for rows and unreadable items
    size: Size
    heat_threshold: float
    region: str | None

    @cached_property
    def heat(self) -> np.ndarray:
        """At the photo's own size."""
        return self.heat_at(self.size)

    def heat_at(self, size: Size) -> np.ndarray:
        if self.grid is None:
            return np.zeros(size, np.float32)
        heat = on_grid(self.grid[None].float(), size)[0].numpy()
        return np.where(region_at(self.region, size), heat, heat.min()) if self.region else heat

    @cached_property
    def mask(self) -> np.ndarray:
        """Empty unless the item is flagged, so a good one has a mask only at the chosen rate."""
        if not self.outlier or self.grid is None:
            return np.zeros(self.size, bool)
        mask = self.heat > self.heat_threshold
        return mask & region_at(self.region, self.size) if self.region else mask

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


def findings(
    detector: FittedDetector,
    source: Source,
    watch: Watcher = unwatched,
    task: str = "score",
    score: str = "default",
    rate: float | None = None,
) -> Iterator[Finding]:
    """In one pass, and in memory that does not grow with the source."""
    threshold, reading = detector.threshold(score, rate), detector.spec.input.reading
    hot = detector.heat_threshold(rate) if detector.has_heat else np.inf
    for span in spans(len(source), _AT_ONCE):

        def tell(progress: Progress, first: int = span.start) -> None:
            watch(Progress(task, first + progress.done, len(source)))

        part = source.subset(span).as_read(reading)
        scored = detector.score(part, tell, heat=True, embeddings=True)
        p_values = detector.p_values(scored, score)
        embeddings = [own for batch in scored.embeddings for own in batch]
        for k, index in enumerate(span):
            grid, size = None, (0, 0)
            if scored.heat and k not in scored.errors:
                grid = scored.heat[k]
                size = scored.sizes[k] if scored.sizes else part.whole(k).shape[:2]
            yield Finding(
                index=index,
                scores={name: float(own[k]) for name, own in scored.scores.items()},
                p_value=float(p_values[k]),
                outlier=bool(scored.scores[score][k] > threshold),
                error=scored.errors.get(k),
                embedding=embeddings[k],
                heat_figures={name: float(own[k]) for name, own in scored.heat_figures.items()},
                grid=grid,
                size=size,
                heat_threshold=hot,
                region=reading.region,
            )


def inspect(detector: FittedDetector, source: Source, rate: float | None = None) -> Inspection:
    found = list(findings(detector, source, rate=rate))
    columns = [(own.scores["default"], own.p_value, own.outlier) for own in found]
    score, p_value, outlier = map(np.array, zip(*columns, strict=True))
    if not detector.has_heat:
        return Inspection(score, p_value, outlier, None, None, None)
    joined = np.stack if len({own.size for own in found}) == 1 else list
    heat, mask = joined([own.heat for own in found]), joined([own.mask for own in found])
    return Inspection(score, p_value, outlier, heat, mask, [own.boxes for own in found])
