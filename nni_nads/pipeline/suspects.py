"""The normal items that a detector keeps: references to compare with, and suspects to check."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batches import read_whole
from ..data.source import Source
from ..detection.gallery import MAX_REFERENCES, MAX_SUSPECTS, Gallery, packed, picture, picture_side
from ..detection.scoring import Scored
from ..detection.spec import Term
from ..errors import NadsError
from ..views import VectorView
from .plan import Plan

_NEIGHBOURS = 5


def suspicious_rows(plan: Plan, scored: Scored, default: Sequence[Term]) -> list[int]:
    """Positions in `plan.items`, whose scores these are. The most unusual comes first."""
    references = torch.cat(scored.embeddings)[: min(len(plan.training), MAX_REFERENCES)]
    # A Gaussian over hundreds of features hides the outliers that it was fitted to, and so does a
    # memory. Their distance from their neighbours does not, so that stands in for the score.
    is_vector = {name: isinstance(view, VectorView) for name, view in plan.input.views.items()}
    hides = all(is_vector.get(term.view, True) for term in default)
    measures = [] if hides else [scored.scores["default"]]
    if plan.whole or any(is_vector.values()):
        measures.append(np.concatenate([_isolation(e, references) for e in scored.embeddings]))
    return _in_turn(measures)[:MAX_SUSPECTS]


def gallery_of(
    source: Source, references: list[int], embeddings: Tensor, suspects: list[int], seen: Scored
) -> tuple[Gallery, dict[str, Any]]:
    """The gallery, and its fields of the spec. `seen` holds the suspects' scores and heat."""
    references = references[:MAX_REFERENCES]

    def pictures(items: list[int]) -> Tensor:
        if len(source.shape) == 1:
            return torch.zeros(0)
        whole = source.as_read(source.reading.model_copy(update={"region": None})).subset(items)
        files = read_whole(whole, partial(picture, side=picture_side(len(items))))
        return packed([b"" if isinstance(file, NadsError) else file for file in files])

    heat = torch.stack(seen.heat).half() if seen.heat else None
    kept = embeddings[: len(references)].clone()
    return Gallery(kept, pictures(references), pictures(suspects), heat), {
        "references": [source.names[i] for i in references],
        "suspects": [source.names[i] for i in suspects],
        "suspect_scores": seen.scores["default"].tolist(),
    }


def _isolation(embeddings: Tensor, references: Tensor) -> Tensor:
    """The mean distance to the nearest references, less the very nearest: it may be the item."""
    distances = torch.cdist(embeddings, references)
    return distances.topk(1 + _NEIGHBOURS, largest=False).values[:, 1:].mean(1)


def _in_turn(measures: Sequence[np.ndarray]) -> list[int]:
    """Each measure's most unusual item, then each one's second, and so on, without repeats."""
    rankings = [np.argsort(-measure, kind="stable").tolist() for measure in measures]
    return list(dict.fromkeys(chain.from_iterable(zip(*rankings, strict=True))))
