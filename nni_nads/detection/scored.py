"""The one scoring loop: from batches of features, extracted or cached, to arrays."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common import hardware
from ..common.progress import Progress, Watcher, unwatched
from ..data.masks import region_at
from ..inspection.alignment import on_photo
from ..inspection.reading import Batch
from .scorer import Scorer
from .thresholds import Thresholds

Columns = dict[str, np.ndarray]  # a number for each item, by name


class Scored(NamedTuple):
    """The scores of many items, a column for each."""

    scores: Columns  # higher is more unusual, and unreadable is infinite
    raw: Columns  # the same, before `Thresholds.scores`
    figures: Columns  # see `RawScores` and `heat_figures`
    kinds: np.ndarray
    errors: Mapping[int, str] = {}  # why each unreadable item is so, by index
    log_likelihoods: Mapping[str, Tensor] = {}  # (items, members), by ensemble
    heat: Sequence[Tensor] = ()  # of each item, on request
    embeddings: Tensor = torch.zeros(0)  # on request

    def readable(self) -> Columns:
        """Return the scores, without the unreadable items."""
        return {name: np.delete(x, list(self.errors)) for name, x in self.scores.items()}

    def of(self, rows: Sequence[int]) -> "Scored":
        """Return the scores, figures and kinds of some readable items."""
        columns = (self.scores, self.raw, self.figures)
        scores, raw, figures = ({k: v[list(rows)] for k, v in table.items()} for table in columns)
        return Scored(scores, raw, figures, self.kinds[list(rows)])

    def readable_log_likelihoods(self, ensemble: str) -> Tensor:
        """Return an ensemble's log-likelihoods of the readable items: (members, items)."""
        values = self.log_likelihoods[ensemble]
        return values[np.delete(np.arange(len(values)), list(self.errors))].T


def heat_figures(heat: Tensor | None, region: str | None) -> dict[str, Tensor]:
    """Return each heat map's maximum, and its lower quartile, which drift raises and no defect."""
    if heat is None:
        return {}
    values = heat.flatten(1)
    if region is not None and (inside := region_at(region, tuple(heat.shape[1:]))).any():
        values = values[:, torch.tensor(inside).flatten()]
    some = values[:, :: 1 + values.shape[1] // 4096]
    return {"hottest": values.amax(1), "background": some.quantile(0.25, dim=1)}


@torch.no_grad()
@hardware.full_float32()
def score_batches(
    scorer: Scorer,
    batches: Iterable[Batch],
    count: int,
    region: str | None,
    thresholds: Thresholds | None,  # None before it is calibrated
    watch: Watcher = unwatched,
    task: str = "score",
    *,
    heat: bool = False,
    embeddings: bool = False,
) -> Scored:
    """Return every score of `count` items, in memory that grows only with the results."""
    scores, raw, figures = (
        defaultdict[str, np.ndarray](partial(np.empty, count)) for _ in range(3)
    )
    errors: dict[int, str] = {}
    kinds, log_likelihoods = np.zeros(count, int), defaultdict(list)
    maps: list[torch.Tensor] = []
    vectors = [torch.zeros(0)]
    for batch in batches:
        found = scorer(batch)
        rows, kind = slice(batch.indices.start, batch.indices.stop), found.kind.cpu()
        described = {
            k: v.cpu() for k, v in (found.figures | heat_figures(found.heat, region)).items()
        }
        for name, values in described.items():
            figures[name][rows] = values
        for name, values in found.scores.items():
            raw[name][rows] = values = values.cpu()
            scores[name][rows] = (
                thresholds.scores(values, kind, described, name) if thresholds else values
            )
        kinds[rows] = kind
        for name, values in found.log_likelihoods.items():
            log_likelihoods[name].append(values.cpu())
        if heat and found.heat is not None:
            whole = found.heat.cpu()
            turned = [on_photo(whole[k, None].float(), p)[0] for k, p in enumerate(batch.poses)]
            maps.extend(turned or whole)
        if embeddings:
            vectors.append(found.embedding.cpu())
        errors.update(batch.errors)
        watch(Progress(task, rows.stop, count))
    for column in scores.values():
        column[list(errors)] = np.inf
    joined = {name: torch.cat(parts) for name, parts in log_likelihoods.items()}
    return Scored(
        dict(scores), dict(raw), dict(figures), kinds, errors, joined, maps, torch.cat(vectors)
    )
