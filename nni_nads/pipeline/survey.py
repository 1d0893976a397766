"""The first pass over the normal items: which can be read, and which show the same thing."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from .. import presets
from ..data import overlaps
from ..data.batches import read_whole
from ..data.groups import Summary, groups_of, summaries
from ..data.layouts import open_photos
from ..data.reading import Reading
from ..data.repeats import Repeats, digest
from ..data.source import Shape, Source
from ..errors import NadsError
from ..progress import Progress, Watcher
from .run import Run

log = logging.getLogger(__name__)

_MAX_NAMED = 10


class Survey(NamedTuple):
    repeats: Repeats
    summaries: dict[int, Summary]  # by item
    groups: dict[int, int]  # by item; exact copies are left out
    unreadable: dict[str, str]

    def overlapped(self, items: list[int]) -> dict[int, list[int]]:
        """For each of these photos that overlaps some of other groups, those groups."""
        thumbnails = torch.from_numpy(np.stack([self.summaries[i].thumbnails[1] for i in items]))
        found = zip(items, overlaps.overlapped(thumbnails), strict=True)
        others = {
            item: sorted({self.groups[items[k]] for k in own} - {self.groups[item]})
            for item, own in found
        }
        return {item: own for item, own in others.items() if own}


def survey(
    run: Run, source: Source, shape: Shape | None, has_backbone: bool, watch: Watcher
) -> Survey:
    """Items are read at `shape`, or without one each at its own size."""
    limit = presets.max_items(run.settings, has_backbone)
    chosen = np.sort(np.random.default_rng(run.seed("sample")).permutation(len(source))[:limit])
    if len(chosen) < len(source):
        log.info(f"Using a random {len(chosen):,} of {len(source):,} items (setting max_items).")
    found, unreadable = {}, {}
    read = zip(chosen.tolist(), summaries(source.subset(chosen), shape), strict=True)
    for done, (item, summary) in enumerate(read, 1):
        if isinstance(summary, NadsError):
            unreadable[source.names[item]] = str(summary)
        else:
            found[item] = summary
        if done % 16 == 0 or done == len(chosen):
            watch(Progress("read", done, len(chosen)))
    if not found:
        raise NadsError(f"None of the items can be read. {commonest_cause(unreadable)}")
    for name, cause in list(unreadable.items())[:_MAX_NAMED]:
        log.warning(f"Left out {name}: {cause}")
    if len(unreadable) > _MAX_NAMED:
        log.warning(f"Left out {len(unreadable) - _MAX_NAMED} more; plan.json names them.")
    repeats = Repeats({item: own.content for item, own in found.items()})
    if copies := len(found) - len(repeats.units):
        log.info(f"{copies:,} exact duplicates stay with their originals, and do not train.")
    folders = source.groups if run.settings.keep_folders else None
    return Survey(repeats, found, groups_of(repeats, found, folders), unreadable)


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
