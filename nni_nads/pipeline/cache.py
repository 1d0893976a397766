"""Each view of each normal item, computed once and then read from disk as it is needed."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import hardware
from ..data.source import Shape, Source
from ..detection.observer import Observer
from ..detection.spec import View
from ..errors import NadsError
from ..progress import Progress, Watcher
from .plan import Plan
from .run import Run

_TYPES = {"pixels": "uint8", "vector": "float32", "map": "float16"}


@dataclass
class CachedView:
    """A file of raw rows that only grows, so that its size says how far it has come."""

    path: Path
    shape: Shape
    dtype: str

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __len__(self) -> int:
        return self.path.stat().st_size // self.row_bytes if self.path.exists() else 0

    def __getitem__(self, rows: Any) -> Tensor:
        values = torch.from_numpy(self._rows[np.asarray(rows)])
        return values.float() if values.is_floating_point() else values

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "shape": self.shape, "dtype": self.dtype}  # for DDP's processes

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", shape=(len(self), *self.shape))

    def write(self, row: int, values: Tensor) -> None:
        try:
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab") as file:
                file.truncate(row * self.row_bytes)
                file.write(values.cpu().numpy().astype(self.dtype).tobytes())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise NadsError(f"Cannot write {self.path}: {error.strerror}.") from error


def cached_views(run: Run, plan: Plan) -> dict[View, CachedView]:
    return {
        view: CachedView(run.cache / f"{view}.bin", shape, _TYPES[view])
        for view, shape in plan.input.views.items()
    }


def fill_cache(run: Run, plan: Plan, source: Source, watch: Watcher) -> None:
    views, items = cached_views(run, plan), plan.items
    done = min(map(len, views.values()))
    if done == len(items):
        return
    observer = Observer(plan.input)
    step = observer.batch_size
    # Resumed on a batch's boundary, so that every row is what an undisturbed run computes.
    for start in range(done - done % step, len(items), step):
        values, errors = source.read(items[start : start + step], plan.input.shape)
        for position, cause in errors.items():
            raise NadsError(
                f"Cannot read {source.names[items[start + position]]} any more: {cause}"
            )
        for view, rows in observer(values.to(hardware.device())).items():
            views[view].write(start, rows)
        watch(
            Progress("features" if observer.backbone else "cache", start + len(values), len(items))
        )
