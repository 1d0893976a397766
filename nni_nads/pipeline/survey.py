"""The first look at the normal items: which to use, and which are unreadable or repeated."""

import hashlib
import logging
import math
from collections.abc import Iterable, Iterator

import numpy as np

from .. import presets
from ..data.batches import read_batches
from ..data.source import Shape, Source
from ..errors import NadsError
from ..progress import Progress, Watcher
from .run import Run

log = logging.getLogger(__name__)

_MAX_NAMED = 10


def sampled(run: Run, source: Source, has_backbone: bool) -> list[int]:
    limit = presets.max_items(run.settings, has_backbone)
    chosen = np.sort(np.random.default_rng(run.seed("sample")).permutation(len(source))[:limit])
    if len(chosen) < len(source):
        log.info(f"Using a random {len(chosen):,} of {len(source):,} items (setting max_items).")
    return chosen.tolist()


def digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).digest()


def digests(source: Source, shape: Shape) -> Iterator[bytes | NadsError]:
    step = max(1, min(1024, 2**21 // math.prod(shape)))
    for indices, values, errors in read_batches(source, shape, step):
        for index, item in zip(indices, values.numpy(), strict=True):
            yield NadsError(errors[index]) if index in errors else digest(item)


def distinct_readable(
    source: Source, items: list[int], contents: Iterable[bytes | NadsError], watch: Watcher
) -> tuple[list[int], dict[str, str]]:
    """Exact duplicates count once, so that none can straddle two splits."""
    first_of: dict[bytes, int] = {}
    unreadable = {}
    for done, (item, content) in enumerate(zip(items, contents, strict=True), 1):
        if isinstance(content, NadsError):
            unreadable[source.names[item]] = str(content)
        else:
            first_of.setdefault(content, item)
        if done % 16 == 0 or done == len(items):
            watch(Progress("read", done, len(items)))

    for name, cause in list(unreadable.items())[:_MAX_NAMED]:
        log.warning(f"Left out {name}: {cause}")
    if len(unreadable) > _MAX_NAMED:
        log.warning(f"Left out {len(unreadable) - _MAX_NAMED} more; plan.json names them.")
    if duplicates := len(items) - len(unreadable) - len(first_of):
        log.info(f"Left out {duplicates:,} exact duplicates.")
    return list(first_of.values()), unreadable
