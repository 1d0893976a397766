"""The first pass over the normal items: which can be read, and which show the same thing."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet

from .. import presets
from ..data import duplicates, overlaps
from ..data.batches import read_whole
from ..data.layouts import open_photos
from ..data.pixels import conform
from ..data.reading import Reading
from ..data.repeats import Repeats, digest, items_of
from ..data.source import Shape, Source
from ..errors import NadsError
from ..extractors.tiling import Size
from ..progress import Progress, Watcher
from .run import Run

log = logging.getLogger(__name__)

_MAX_NAMED = 10
_MAX_COMPARED = 10_000  # each image is compared with every other


class Summary(NamedTuple):
    content: bytes
    size: Size = (0, 0)
    thumbnails: tuple[np.ndarray, ...] = ()  # by which duplicates, and overlaps, are found

    @classmethod
    def of_photo(cls, pixels: np.ndarray) -> "Summary":
        sides = (duplicates.SIDE, overlaps.SIDE)
        thumbnails = tuple(conform(pixels[None], (1, side, side))[0].copy() for side in sides)
        return cls(digest(pixels), pixels.shape[:2], thumbnails)


class Survey(NamedTuple):
    repeats: Repeats
    summaries: dict[int, Summary]  # by item
    groups: dict[int, int]  # by item; exact copies are left out
    unreadable: dict[str, str]

    def overlapped(self, references: list[int], held: list[int]) -> dict[int, list[int]]:
        """For each photo that overlaps `references` of other groups than its own, those groups."""
        items = references + held
        thumbnails = torch.from_numpy(np.stack([self.summaries[i].thumbnails[1] for i in items]))
        found = zip(items, overlaps.overlapped(thumbnails, len(references)), strict=True)
        groups = {
            item: sorted({self.groups[references[k]] for k in own} - {self.groups.get(item, -1)})
            for item, own in found
        }
        return {item: own for item, own in groups.items() if own}


def survey(
    run: Run, source: Source, shape: Shape | None, has_backbone: bool, watch: Watcher
) -> Survey:
    """Items are read at `shape`, or without one each at its own size."""
    limit = presets.max_items(run.settings, has_backbone)
    chosen = np.sort(np.random.default_rng(run.seed("sample")).permutation(len(source))[:limit])
    if len(chosen) < len(source):
        log.info(f"Using a random {len(chosen):,} of {len(source):,} items (setting max_items).")
    # Different small images, such as two digits, may be as alike as two shots of one part.
    is_detailed = has_backbone and min(source.shape[1:]) >= overlaps.SIDE
    compares = shape is None or (is_detailed and len(chosen) <= _MAX_COMPARED)
    summaries, unreadable = {}, {}
    read = zip(chosen.tolist(), _summaries(source.subset(chosen), shape, compares), strict=True)
    for done, (item, summary) in enumerate(read, 1):
        if isinstance(summary, NadsError):
            unreadable[source.names[item]] = str(summary)
        else:
            summaries[item] = summary
        if done % 16 == 0 or done == len(chosen):
            watch(Progress("read", done, len(chosen)))
    if not summaries:
        raise NadsError(f"None of the items can be read. {commonest_cause(unreadable)}")
    for name, cause in list(unreadable.items())[:_MAX_NAMED]:
        log.warning(f"Left out {name}: {cause}")
    if len(unreadable) > _MAX_NAMED:
        log.warning(f"Left out {len(unreadable) - _MAX_NAMED} more; plan.json names them.")
    repeats = Repeats({item: own.content for item, own in summaries.items()})
    if copies := len(summaries) - len(items := repeats.units):
        log.info(f"{copies:,} exact duplicates stay with their originals, and do not train.")
    labellings: list[Sequence[object]] = []
    if compares:
        thumbnails = torch.from_numpy(np.stack([summaries[item].thumbnails[0] for item in items]))
        alike = zip(items, duplicates.near_duplicates(thumbnails), strict=True)
        labellings.append([-1 - item if item in repeats.common else own for item, own in alike])
    if run.settings.keep_folders:
        labellings.append([source.groups[item] for item in items])
    return Survey(repeats, summaries, _joined(items, labellings), unreadable)


def known_defects(run: Run, reading: Reading) -> Source | None:
    return None if run.defects is None else open_photos(run.defects).source.as_read(reading)


def check_known_photos(known: Source, source: Source, good: Survey) -> None:
    if len(known) > presets.MAX_DEFECTS:
        raise NadsError(f"Give at most {presets.MAX_DEFECTS} known defects, not {len(known):,}.")
    items = {summary.content: item for item, summary in good.summaries.items()}
    for name, content in zip(known.names, read_whole(known, digest), strict=True):
        if isinstance(content, NadsError):
            raise NadsError(f"Cannot read the known defect {name}: {content}")
        if content in items:
            raise NadsError(
                f"The known defect {name} is also among the good photos, as "
                f"{source.names[items[content]]}. Remove it from one of the two."
            )


def commonest_cause(unreadable: Mapping[str, str]) -> str:
    ((cause, count),) = Counter(unreadable.values()).most_common(1)
    return f"In {count:,} of them: {cause}"


def _summaries(
    source: Source, shape: Shape | None, compares: bool
) -> Iterator[Summary | NadsError]:
    if shape is None:
        yield from read_whole(source, Summary.of_photo)
        return
    for item in items_of(source, shape):
        if isinstance(item, NadsError):
            yield item
        else:
            photo = Summary.of_photo(item.transpose(1, 2, 0)) if compares else Summary(b"")
            yield photo._replace(content=digest(item))


def _joined(items: list[int], labellings: Sequence[Sequence[object]]) -> dict[int, int]:
    """Items that share a label in any labelling are one group, which goes by one of them."""
    groups = DisjointSet(items)
    for labels in labellings:
        first_of: dict[object, int] = {}
        for item, label in zip(items, labels, strict=True):
            groups.merge(first_of.setdefault(label, item), item)
    return {item: groups[item] for item in items}
