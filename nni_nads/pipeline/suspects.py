"""The normal items that a detector keeps: references to compare with, and suspects to check."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..data.source import Source
from ..detection.gallery import MAX_REFERENCES, MAX_SUSPECTS, Gallery, thumbnail_shape
from ..detection.scoring import Scored
from ..detection.spec import Term
from ..views import VectorView
from .plan import Plan

_NEIGHBOURS = 5


def make_gallery(
    plan: Plan, source: Source, scored: Scored, default: Sequence[Term]
) -> tuple[Gallery, dict[str, list[str]]]:
    """Given the scores of `plan.items`."""
    references = plan.training[:MAX_REFERENCES]
    embeddings = torch.cat(scored.embeddings)[: len(references)].clone()

    # A Gaussian over hundreds of features hides the outliers that it was fitted to. Their distance
    # from their neighbours does not, so for vectors that stands in for the score.
    is_vector = {name: isinstance(view, VectorView) for name, view in plan.input.views.items()}
    # A memory hides them too, since each is its own nearest item.
    measures = (
        [] if all(is_vector.get(t.view, True) for t in default) else [scored.scores["default"]]
    )
    if plan.whole or any(is_vector.values()):
        measures.append(np.concatenate([_isolation(e, embeddings) for e in scored.embeddings]))
    suspects = [plan.items[row] for row in _in_turn(measures)]
    return gallery_of(plan, source, references, embeddings, suspects)


def gallery_of(
    plan: Plan, source: Source, references: list[int], embeddings: Tensor, suspects: list[int]
) -> tuple[Gallery, dict[str, list[str]]]:
    """The gallery, and the names of its "references" and "suspects"."""
    kept = {"references": references[:MAX_REFERENCES], "suspects": suspects[:MAX_SUSPECTS]}

    def thumbnails(items: list[int]) -> Tensor:
        if len(plan.input.shape) == 1:
            return torch.zeros(0)
        return source.read(items, thumbnail_shape(plan.input.shape)).values

    gallery = Gallery(embeddings[:MAX_REFERENCES], *map(thumbnails, kept.values()))
    return gallery, {part: [source.names[i] for i in items] for part, items in kept.items()}


def _isolation(embeddings: Tensor, references: Tensor) -> Tensor:
    """The mean distance to the nearest references, less the very nearest: it may be the item."""
    distances = torch.cdist(embeddings, references)
    return distances.topk(1 + _NEIGHBOURS, largest=False).values[:, 1:].mean(1)


def _in_turn(measures: Sequence[np.ndarray]) -> list[int]:
    """Each measure's most unusual item, then each one's second, and so on, without repeats."""
    rankings = [np.argsort(-measure, kind="stable").tolist() for measure in measures]
    return list(dict.fromkeys(chain.from_iterable(zip(*rankings, strict=True))))
