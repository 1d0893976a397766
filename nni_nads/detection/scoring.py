"""The one scoring loop: from batches of examples, read or cached, to arrays."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..progress import Progress, Watcher, unwatched
from ..views.observer import Examples
from .scorer import Scorer


class Observed(NamedTuple):
    indices: range
    examples: Examples
    errors: dict[int, str]


class Scored(NamedTuple):
    scores: dict[str, np.ndarray]  # by name; higher is more unusual, and unreadable is infinite
    errors: dict[int, str]  # why each unreadable item is so, by index
    log_likelihoods: dict[str, Tensor]  # (items, members), by view
    heat: list[Tensor]  # of each item, on request
    embeddings: list[Tensor]  # of each batch, on request

    def readable(self) -> dict[str, np.ndarray]:
        return {name: np.delete(values, list(self.errors)) for name, values in self.scores.items()}

    def readable_log_likelihoods(self, view: str) -> Tensor:
        """Of shape (members, items)."""
        values = self.log_likelihoods[view]
        return values[np.delete(np.arange(len(values)), list(self.errors))].T


@torch.no_grad()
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
    scored = Scored(scores, {}, {}, [], [])
    for indices, examples, errors in batches:
        found = scorer(examples)
        for name, values in found.scores.items():
            scores[name][indices.start : indices.stop] = values.cpu()
        for view, values in found.log_likelihoods.items():
            log_likelihoods[view].append(values.cpu())
        if heat and found.heat is not None:
            scored.heat.extend(found.heat.cpu())
        if embeddings:
            scored.embeddings.append(found.embedding.cpu())
        scored.errors.update(errors)
        watch(Progress(task, indices.stop, count))
    for column in scores.values():
        column[list(scored.errors)] = np.inf
    return scored._replace(
        log_likelihoods={v: torch.cat(own) for v, own in log_likelihoods.items()}
    )
