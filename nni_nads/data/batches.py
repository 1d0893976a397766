"""The one way to go through a source: batch by batch, with files decoded ahead."""

import multiprocessing
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .source import Shape, Source

_MAX_WORKERS = 8  # each holds one image at its full size
_MIN_FILES = 32  # for fewer, starting workers takes longer than decoding


class Batch(NamedTuple):
    indices: range
    values: Tensor  # zeros for an unreadable item
    errors: dict[int, str]  # why each unreadable item is so, by its index in the source


def spans(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def read_batches(source: Source, shape: Shape, size: int) -> Iterator[Batch]:
    source.read([], shape)  # a shape that does not fit is refused here, and not in a worker
    batches, workers = spans(len(source), size), _workers(source)
    loader = DataLoader(
        _Reads(source, shape),
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        collate_fn=tuple,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # or it would draw from the caller's random numbers
    )
    for indices, (values, errors) in zip(batches, loader, strict=True):
        causes = {indices[position]: cause for position, cause in errors.items()}
        yield Batch(indices, torch.from_numpy(values), causes)


class _Reads(Dataset):
    def __init__(self, source: Source, shape: Shape) -> None:
        self.source, self.shape = source, shape

    def __getitem__(self, indices: Any) -> tuple[np.ndarray, dict[int, str]]:
        values, errors = self.source.read(indices, self.shape)
        return values.numpy(), errors  # a tensor would need shared memory, which containers lack


def _workers(source: Source) -> int:
    # Only a forked worker starts without running the user's script again.
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    threads = torch.get_num_threads()
    is_worth_it = source.decodes_files and len(source) >= _MIN_FILES and threads > 1
    return min(threads, _MAX_WORKERS) if may_fork and is_worth_it else 0
