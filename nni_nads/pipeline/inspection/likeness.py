"""A first look at the good photos: their sizes, and which of them show the same thing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet

from ...data import duplicates, overlaps
from ...data.batches import read_whole
from ...data.pixels import conform
from ...data.repeats import Repeats, digest
from ...data.source import Source
from ...errors import NadsError
from ...presets import MAX_DEFECTS
from ...progress import Watcher
from ...views.optics import Size
from ..run import Run
from ..survey import sampled, surveyed


class Glance(NamedTuple):
    content: bytes
    size: Size
    for_duplicates: np.ndarray
    for_overlaps: np.ndarray

    @classmethod
    def at(cls, pixels: np.ndarray) -> "Glance":
        small, larger = (
            conform(pixels[None], (1, side, side))[0].copy()
            for side in (duplicates.SIDE, overlaps.SIDE)
        )
        return cls(digest(pixels), pixels.shape[:2], small, larger)


class Likeness(NamedTuple):
    repeats: Repeats
    glances: dict[int, Glance]  # by item
    groups: dict[int, int]  # of near duplicates, by item; exact copies are left out
    unreadable: dict[str, str]

    def overlapped(self, references: list[int], held: list[int]) -> dict[int, list[int]]:
        """For each item that overlaps `references` of other groups than its own, those groups."""
        items = references + held
        thumbnails = torch.from_numpy(np.stack([self.glances[i].for_overlaps for i in items]))
        groups = (
            sorted({self.groups[references[k]] for k in own} - {self.groups.get(item, -1)})
            for item, own in zip(
                items, overlaps.overlapped(thumbnails, len(references)), strict=True
            )
        )
        return {item: own for item, own in zip(items, groups, strict=True) if own}


def likeness_of(run: Run, source: Source, known: Source | None, watch: Watcher) -> Likeness:
    bad = _defect_names(known) if known is not None else {}
    chosen, glances = sampled(run, source, has_backbone=True), {}

    def contents() -> Iterator[bytes | NadsError]:
        for item, seen in zip(chosen, read_whole(source.subset(chosen), Glance.at), strict=True):
            if not isinstance(seen, NadsError):
                glances[item] = seen
                if seen.content in bad:
                    raise NadsError(
                        f"The known defect {bad[seen.content]} is also among the good photos, as "
                        f"{source.names[item]}. Remove it from one of the two."
                    )
            yield seen if isinstance(seen, NadsError) else seen.content

    repeats, unreadable = surveyed(source, chosen, contents(), watch)
    items = repeats.units
    thumbnails = np.stack([glances[item].for_duplicates for item in items])
    alike = duplicates.near_duplicates(torch.from_numpy(thumbnails))
    labellings: list[Sequence[object]] = [
        [
            -1 - item if item in repeats.common else own
            for item, own in zip(items, alike, strict=True)
        ]
    ]
    if run.settings.keep_folders:
        labellings.append([source.groups[i] for i in items])
    return Likeness(repeats, glances, _joined(items, labellings), unreadable)


def _defect_names(known: Source) -> dict[bytes, str]:
    if len(known) > MAX_DEFECTS:
        raise NadsError(f"Give at most {MAX_DEFECTS} known defects, not {len(known):,}.")
    names = {}
    for name, content in zip(known.names, read_whole(known, digest), strict=True):
        if isinstance(content, NadsError):
            raise NadsError(f"Cannot read the known defect {name}: {content}")
        names[content] = name
    return names


def _joined(items: list[int], labellings: Sequence[Sequence[object]]) -> dict[int, int]:
    """Items that share a label in any labelling are one group, which goes by one of them."""
    groups = DisjointSet(items)
    for labels in labellings:
        first_of: dict[object, int] = {}
        for item, label in zip(items, labels, strict=True):
            groups.merge(first_of.setdefault(label, item), item)
    return {item: groups[item] for item in items}
