"""The one scoring loop: from batches of examples, read or cached, to arrays."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import hardware
from ..data.masks import region_at
from ..progress import Progress, Watcher, unwatched
from ..views.observer import Examples
from ..views.optics import Size
from .scorer import Scorer


class Observed(NamedTuple):
    indices: range
    examples: Examples
    errors: dict[int, str]
    sizes: Sequence[Size] = ()  # of the photos as they were taken, where the reader saw them


class Scored(NamedTuple):
    scores: dict[str, np.ndarray]  # by name; higher is more unusual, and unreadable is infinite
    errors: dict[int, str]  # why each unreadable item is so, by index
    log_likelihoods: dict[str, Tensor]  # (items, members), by view
    heat: list[Tensor]  # of each item, on request
    embeddings: list[Tensor]  # of each batch, on request
    heat_figures: dict[str, np.ndarray]  # see `figures_of`
    sizes: list[Size]

    def readable(self, columns: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
        """The scores, or other `columns`, without the unreadable items."""
        columns = self.scores if columns is None else columns
        return {name: np.delete(values, list(self.errors)) for name, values in columns.items()}

    def of(self, rows: Sequence[int]) -> "Scored":
        """The scores and heat figures of some readable items."""
        scores, figures = (
            {k: v[rows] for k, v in own.items()} for own in (self.scores, self.heat_figures)
        )
        return Scored(scores, {}, {}, [], [], figures, [])

    def readable_log_likelihoods(self, view: str) -> Tensor:
        """Of shape (members, items)."""
        values = self.log_likelihoods[view]
        return values[np.delete(np.arange(len(values)), list(self.errors))].T


def figures_of(heat: Tensor, region: str | None) -> dict[str, Tensor]:
    """A defect raises the hottest place, and drift raises the background too."""
    values = heat.flatten(1)
    if region is not None and (inside := region_at(region, tuple(heat.shape[1:]))).any():
        values = values[:, torch.tensor(inside).flatten()]
    some = values[:, :: 1 + values.shape[1] // 4096]
    return {"hottest": values.amax(1), "background": some.quantile(0.25, dim=1)}


@torch.no_grad()
@hardware.full_float32()
def score_batches(
    scorer: Scorer,
    batches: Iterable[Observed],
    count: int,
    watch: Watcher = unwatched,
    task: str = "score",
    *,
    heat: bool = False,
    embeddings: bool = False,
) -> Scored:
    """Every score of `count` items, in memory that grows only with the results."""
    scores: dict[str, np.ndarray] = {name: np.empty(count) for name in scorer.terms}
    log_likelihoods = defaultdict(list)
    scored = Scored(scores, {}, {}, [], [], {}, [])
    for indices, examples, errors, sizes in batches:
        found = scorer(examples)
        for name, values in found.scores.items():
            scores[name][indices.start : indices.stop] = values.cpu()
        for view, values in found.log_likelihoods.items():
            log_likelihoods[view].append(values.cpu())
        if found.heat is not None:
            for name, values in figures_of(found.heat, scorer.region).items():
                if name not in scored.heat_figures:
                    scored.heat_figures[name] = np.empty(count)
                scored.heat_figures[name][indices.start : indices.stop] = values.cpu()
        if heat and found.heat is not None:
            scored.heat.extend(found.heat.cpu())
            scored.sizes.extend(sizes)
        if embeddings:
            scored.embeddings.append(found.embedding.cpu())
        scored.errors.update(errors)
        watch(Progress(task, indices.stop, count))
    for column in scores.values():
        column[list(scored.errors)] = np.inf
    return scored._replace(
        log_likelihoods={v: torch.cat(own) for v, own in log_likelihoods.items()}
    )
