"""Each view of each normal item, computed once and then read from disk as it is needed."""

from collections.abc import Iterator, Sequence

from .. import hardware
from ..data.batches import read_batches, spans
from ..data.row_file import RowFile
from ..data.source import Source
from ..detection.scoring import Observed
from ..errors import NadsError
from ..progress import Progress, Watcher
from ..views.observer import Observer
from .plan import Plan
from .run import Run


def cached_views(run: Run, plan: Plan) -> dict[str, RowFile]:
    return {
        name: RowFile(run.cache / f"{name}.bin", view.shape, view.dtype)
        for name, view in plan.input.views.items()
    }


def cached_batches(run: Run, plan: Plan, rows: Sequence[int]) -> Iterator[Observed]:
    caches = cached_views(run, plan)
    for span in spans(len(rows), plan.input.batch_size):
        own = rows[span.start : span.stop]
        yield Observed(span, {view: cache[own] for view, cache in caches.items()}, {})


def fill_cache(run: Run, plan: Plan, source: Source, watch: Watcher) -> None:
    caches, count, size = cached_views(run, plan), len(plan.items), plan.input.batch_size
    done = min(map(len, caches.values()))
    if done == count:
        return
    # Resumed on a batch's boundary, so that every row is what an undisturbed run computes.
    first = done - done % size
    observer, left = Observer(plan.input), source.subset(plan.items[first:])
    for indices, values, errors in read_batches(left, plan.input.shape, size):
        for index, cause in errors.items():
            raise NadsError(f"Cannot read {left.names[index]} any more: {cause}")
        for view, rows in observer(values.to(hardware.device())).items():
            caches[view].write(first + indices.start, rows)
        watch(Progress("features" if observer.backbone else "cache", first + indices.stop, count))
