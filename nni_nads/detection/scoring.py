"""The one scoring loop: from batches of features, extracted or cached, to arrays."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import hardware
from ..data.masks import region_at
from ..extractors.extraction import Batch
from ..progress import Progress, Watcher, unwatched
from .scorer import Scorer

Columns = dict[str, np.ndarray]  # a number for each item, by name


class Scored(NamedTuple):
    scores: Columns  # higher is more unusual, and unreadable is infinite
    heat_figures: Columns  # see `figures_of`
    errors: Mapping[int, str] = {}  # why each unreadable item is so, by index
    log_likelihoods: Mapping[str, Tensor] = {}  # (items, members), by ensemble
    heat: Sequence[Tensor] = ()  # of each item, on request
    embeddings: Tensor = torch.zeros(0)  # on request

    def readable(self, columns: Columns | None = None) -> Columns:
        """The scores, or other `columns`, without the unreadable items."""
        columns = self.scores if columns is None else columns
        return {name: np.delete(values, list(self.errors)) for name, values in columns.items()}

    def of(self, rows: Sequence[int]) -> "Scored":
        """The scores and heat figures of some readable items."""
        scores, figures = (
            {k: v[rows] for k, v in own.items()} for own in (self.scores, self.heat_figures)
        )
        return Scored(scores, figures)

    def readable_log_likelihoods(self, ensemble: str) -> Tensor:
        """Of shape (members, items)."""
        values = self.log_likelihoods[ensemble]
        return values[np.delete(np.arange(len(values)), list(self.errors))].T


def figures_of(heat: Tensor | None, region: str | None) -> dict[str, Tensor]:
    """A defect raises the hottest place, and drift raises the background too."""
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
    watch: Watcher = unwatched,
    task: str = "score",
    *,
    heat: bool = False,
    embeddings: bool = False,
) -> Scored:
    """Every score of `count` items, in memory that grows only with the results."""
    scores, figures = {name: np.empty(count) for name in scorer.terms}, {}
    errors: dict[int, str] = {}
    log_likelihoods, maps, vectors = defaultdict(list), [], [torch.zeros(0)]
    for batch in batches:
        found, rows = scorer(batch.features, batch.without), batch.indices
        for name, values in found.scores.items():
            scores[name][rows.start : rows.stop] = values.cpu()
        for name, values in figures_of(found.heat, region).items():
            if name not in figures:
                figures[name] = np.empty(count)
            figures[name][rows.start : rows.stop] = values.cpu()
        for name, values in found.log_likelihoods.items():
            log_likelihoods[name].append(values.cpu())
        if heat and found.heat is not None:
            maps.extend(found.heat.cpu())
        if embeddings:
            vectors.append(found.embedding.cpu())
        errors.update(batch.errors)
        watch(Progress(task, rows.stop, count))
    for column in scores.values():
        column[list(errors)] = np.inf
    joined = {name: torch.cat(own) for name, own in log_likelihoods.items()}
    return Scored(scores, figures, errors, joined, maps, torch.cat(vectors))
