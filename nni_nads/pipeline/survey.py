"""The first look at the normal items: which to use, and which are unreadable or repeated."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from .. import presets
from ..data.layouts import open_photos
from ..data.reading import Reading
from ..data.repeats import Repeats
from ..data.source import Source
from ..errors import NadsError
from ..progress import Progress, Watcher
from .run import Run

log = logging.getLogger(__name__)

_MAX_NAMED = 10


def known_defects(run: Run, reading: Reading) -> Source | None:
    return None if run.defects is None else open_photos(run.defects).source.as_read(reading)


def sampled(run: Run, source: Source, has_backbone: bool) -> list[int]:
    limit = presets.max_items(run.settings, has_backbone)
    chosen = np.sort(np.random.default_rng(run.seed("sample")).permutation(len(source))[:limit])
    if len(chosen) < len(source):
        log.info(f"Using a random {len(chosen):,} of {len(source):,} items (setting max_items).")
    return chosen.tolist()


def surveyed(
    source: Source, items: list[int], contents: Iterable[bytes | NadsError], watch: Watcher
) -> tuple[Repeats, dict[str, str]]:
    """The readable items, and why each other one is not."""
    readable, unreadable = {}, {}
    for done, (item, content) in enumerate(zip(items, contents, strict=True), 1):
        if isinstance(content, NadsError):
            unreadable[source.names[item]] = str(content)
        else:
            readable[item] = content
        if done % 16 == 0 or done == len(items):
            watch(Progress("read", done, len(items)))

    if not readable:
        raise NadsError(f"None of the items can be read. {commonest_cause(unreadable)}")
    for name, cause in list(unreadable.items())[:_MAX_NAMED]:
        log.warning(f"Left out {name}: {cause}")
    if len(unreadable) > _MAX_NAMED:
        log.warning(f"Left out {len(unreadable) - _MAX_NAMED} more; plan.json names them.")
    repeats = Repeats(readable)
    if copies := len(readable) - len(repeats.units):
        log.info(f"{copies:,} exact duplicates stay with their originals, and do not train.")
    return repeats, unreadable


def commonest_cause(unreadable: Mapping[str, str]) -> str:
    ((cause, count),) = Counter(unreadable.values()).most_common(1)
    return f"In {count:,} of them: {cause}"
