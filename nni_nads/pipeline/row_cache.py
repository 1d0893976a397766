"""The cache of items that are all read at one shape: a file of rows for each extractor."""

import shutil
from collections.abc import Iterable, Sequence
from functools import cached_property

from torch import Tensor

from ..data.batches import read_batches, spans
from ..data.row_file import RowFile
from ..data.source import Source
from ..errors import NadsError
from ..extractors.base import as_grid
from ..extractors.tiling import UNTILED, Tile
from ..progress import Progress, Watcher
from ..training.batches import NormalExamples
from .cache import UNRELATED, Entry, FeatureCache
from .plan import WHOLE
from .synthetic import known_items, synthetic_items


class RowCache(FeatureCache):
    def file(self, extractor: str, kind: str = "good") -> RowFile:
        own, prefix = self.plan.input.extractors[extractor], f"{kind}-" * (kind != "good")
        return RowFile(self.folder / f"{prefix}{extractor}.bin", own.shape, own.dtype)

    def examples(self, extractor: str) -> NormalExamples:
        training, validation = len(self.plan.training), len(self.plan.validation)
        rows = range(training), range(training, training + validation)
        return NormalExamples(
            self.file(extractor), *rows, self.plan.input.extractors[extractor].bit_depth
        )

    @property
    def is_filled(self) -> bool:
        files = map(self.file, self.plan.input.extractors)
        return super().is_filled and all(len(own) == len(self._rows) for own in files)

    def fill(self, source: Source, watch: Watcher) -> None:
        spec, items = self.plan.input, list(self._rows)
        done = min(len(self.file(name)) for name in spec.extractors)
        # Resumed on a batch's boundary, so that every row is what an undisturbed run computes.
        left = source.subset(items[(first := done - done % spec.batch_size) :])
        for indices, values, errors in read_batches(left, spec.shape, spec.batch_size):
            for index, cause in errors.items():
                raise NadsError(f"Cannot read {left.names[index]} any more: {cause}")
            self._write("good", first + indices.start, values)
            watch(
                Progress("features" if spec.backbone else "cache", first + indices.stop, len(items))
            )
        listing = {}
        if WHOLE in self.plan.ensembles:
            good = tuple(self.plan.validation[: self.plan.budget.validation_patches])
            self._write("synthetic", 0, synthetic_items(self.run, self.plan, source, good))
            listing = {kind: [Entry(kind, good)] for kind in ("good", "synthetic")}
            if (known := known_items(self.run, self.plan)) is not None:
                self._write("known", 0, known)
                listing["known"] = [Entry("known", (UNRELATED,) * len(known))]
        self.write_listing(listing)

    def entries(self, items: Sequence[int]) -> list[Entry]:
        batches = spans(len(items), self.plan.input.batch_size)
        return [Entry("good", tuple(items[own.start : own.stop])) for own in batches]

    def tiles(self, entry: Entry, scale: int) -> list[tuple[Tile, Entry]]:
        return [(UNTILED, entry)]

    def grid(self, key: Entry, extractor: str) -> Tensor:
        rows = [self._rows[i] for i in key.items] if key.name == "good" else range(len(key.items))
        return as_grid(self.file(extractor, key.name)[rows]).to(self.device)

    def shrink(self, scales: Iterable[int]) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @cached_property
    def _rows(self) -> dict[int, int]:
        items = self.plan.training + self.plan.validation + self.plan.calibration
        return {item: row for row, item in enumerate(items)}

    def _write(self, kind: str, row: int, items: Tensor) -> None:
        grids = self.extraction(items.to(self.device), self.plan.input.extractors)
        for name, grid in grids.items():
            self.file(name, kind).write(row, grid)
