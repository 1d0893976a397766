"""Items that are exactly alike: stray copies of a file, or a state that really is common."""

import hashlib
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from ..errors import NadsError
from .batches import read_batches
from .source import Shape, Source

_COMMON_SHARE, _COMMON_RATIO = 0.01, 3


def digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).digest()


def items_of(source: Source, shape: Shape) -> Iterator[np.ndarray | NadsError]:
    """Each item as it is read at `shape`, or why it cannot be."""
    step = max(1, min(1024, 2**21 // math.prod(shape)))
    for indices, values, errors in read_batches(source, shape, step):
        for index, item in zip(indices, values.numpy(), strict=True):
            yield NadsError(errors[index]) if index in errors else item


class Repeats:
    """A copy on the other side of a split would flatter a density, so copies go as one unit.

    But an item that is far commoner than the rest, such as the reading of an idle machine, will
    come again. Each of its copies is a unit, and so every split gets its share.
    """

    def __init__(self, contents: Mapping[int, bytes]) -> None:
        self.contents = contents
        alike = defaultdict(list)
        for item, content in contents.items():
            alike[content].append(item)
        counts = [len(own) for own in alike.values()] or [1]
        least = max(_COMMON_RATIO * statistics.median(counts), _COMMON_SHARE * len(contents))
        self.common = {item for own in alike.values() if len(own) > least for item in own}
        times = math.gcd(*counts)  # where the whole set was copied
        self._copies = {own[0]: own[::times] for own in alike.values()}
        self._copies |= {item: [item] for item in self.common}
        self.units = sorted(self._copies)  # each goes by its first item

    def weighted(self, units: list[int]) -> list[int]:
        """With their copies, so that each has its true share among calibration scores."""
        return [item for unit in units for item in self._copies[unit]]

    def keys(self, units: list[int]) -> list[int]:
        """By which these will be known again. A common item is no sign of a mix-up."""
        return [key_of(self.contents[unit]) for unit in units if unit not in self.common]


def key_of(content: bytes) -> int:
    return int.from_bytes(content[:6])  # few enough digits for any reader of JSON
