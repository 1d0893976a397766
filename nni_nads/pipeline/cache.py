"""The features of a run's items, computed once and then read from disk as they are needed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from .. import hardware
from ..data.source import Source
from ..extractors.extraction import Batch, Extraction, Features, Wanted
from ..extractors.tiling import Tile
from ..files import read_json, write_json
from ..progress import Watcher
from .plan import Plan
from .run import Run

UNRELATED = -1  # in place of the normal item that an entry shows


class Entry(NamedTuple):
    """A batch in the cache: one photo, or many items of one shape."""

    name: str
    items: tuple[int, ...]  # the normal item that each shows, or was made of


# Held-out items, the same as they might be on another day, and the search's outliers; and the false
# alarms that updates have corrected.
_LISTED = ("good", "varied", "synthetic", "known", "accepted")
Listing = dict[str, list[Entry]]


class FeatureCache(ABC):
    """Items of one shape lie in rows, for flows to train on, and photos of any size in tiles."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run, self.plan, self.folder = run, plan, run.cache
        self.source: Source | None = None  # the normal items, where they are at hand
        self.device = hardware.device()  # asking takes as long as reading a tile

    @abstractmethod
    def fill(self, source: Source, watch: Watcher) -> None:
        """With the normal items and the search's outliers. It resumes, and `listing` comes last."""

    @abstractmethod
    def entries(self, items: Sequence[int]) -> list[Entry]:
        """Of normal items."""

    @abstractmethod
    def tiles(self, entry: Entry, scale: int) -> Sequence[tuple[Tile, Any]]:
        """Each with the key of its features. Tiles with the same pixels may share one."""

    @abstractmethod
    def grid(self, key: Any, extractor: str) -> Tensor: ...

    @abstractmethod
    def shrink(self, scales: Iterable[int]) -> None:
        """To what a finished run keeps, whose members work at these scales."""

    def require(self, items: Sequence[int], wanted: Wanted, watch: Watcher) -> None:  # noqa: B027
        """Add the normal items that `fill` left out, since the search does without them."""

    def related(self, entry: Entry) -> list[int]:
        """The groups that densities must forget, for `entry` to be new to them."""
        return []

    def pose(self, entry: Entry, scale: int) -> Tensor | None:
        """Of a photo whose part was aligned."""
        return None

    @cached_property
    def extraction(self) -> Extraction:
        return Extraction(self.plan.input)

    @property
    def is_filled(self) -> bool:
        return (self.folder / "listing.json").exists()

    def listing(self) -> Listing:
        stored = read_json(self.folder / "listing.json")
        return {
            kind: [Entry(name, tuple(items)) for name, items in stored.get(kind, [])]
            for kind in _LISTED
        }

    def write_listing(self, listing: Mapping[str, Sequence[Entry]]) -> None:
        write_json(self.folder / "listing.json", listing)

    def features(self, entry: Entry, wanted: Wanted) -> Iterator[Features]:
        for scale, names in wanted.items():
            for tile, key in self.tiles(entry, scale):
                yield Features(tile, {name: self.grid(key, name) for name in names})

    def batches(self, entries: Sequence[Entry], wanted: Wanted) -> Iterator[Batch]:
        """To be scored as if the densities had never seen them."""
        done = 0
        for entry in entries:
            indices = range(done, done := done + len(entry.items))
            features, pose = self.features(entry, wanted), self.pose(entry, next(iter(wanted)))
            yield Batch(indices, features, pose=pose, without=self.related(entry))
