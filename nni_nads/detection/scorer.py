"""All views' ensembles, joined into one score of each name."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .ensemble import Ensemble, Evidence
from .spec import Term, View
from .typicality import centre_and_spread

SCORES = ("default", "likelihood", "waic", "disagreement", "typicality", "local")

# Chosen on the development pairs; docs/detection.md has the figures.
_DEFAULT_TERMS = [
    Term(view="pixels", score="typicality"),
    Term(view="pixels", score="likelihood"),
    Term(view="vector", score="likelihood"),
    Term(view="map", score="local"),
]


_MIN_MAP_POSITIONS = 64  # a coarser map shows no small defects, and only adds noise


def default_terms(views: Mapping[View, tuple[int, ...]]) -> list[Term]:
    """Given each view's shape."""
    coarse = "map" in views and math.prod(views["map"][1:]) < _MIN_MAP_POSITIONS
    return [t for t in _DEFAULT_TERMS if t.view in views and not (coarse and t.view == "map")]


class Scorer(nn.Module):
    """With several views, a score is the largest of theirs, each on the scale of normal items."""

    scales: Tensor  # (views, scores, 2): the median and the spread on validation items

    def __init__(self, ensembles: Mapping[View, Ensemble], default: list[Term]) -> None:
        super().__init__()
        self.ensembles = dict(ensembles)
        self.views = nn.ModuleDict(self.ensembles)  # type: ignore[arg-type]
        self.default = default
        unscaled = torch.tensor([0.0, 1.0], dtype=torch.float64)
        self.register_buffer("scales", unscaled.repeat(len(ensembles), len(SCORES), 1))

    def evidence(self, views: Mapping[View, Tensor]) -> dict[View, Evidence]:
        return {view: ensemble(views[view]) for view, ensemble in self.ensembles.items()}

    def fit(self, validation: Mapping[View, Evidence]) -> None:
        for view, ensemble in self.ensembles.items():
            ensemble.fit(validation[view])
            for name, values in ensemble.scores(validation[view]).items():
                if name != "typicality":  # it is on that scale already
                    self._scale(view, name).copy_(centre_and_spread(values))

    def scores(self, evidence: Mapping[View, Evidence]) -> dict[str, Tensor]:
        own = {view: ensemble.scores(evidence[view]) for view, ensemble in self.ensembles.items()}

        def joined(terms: list[tuple[View, str]]) -> Tensor:
            if len(terms) == 1:
                return own[terms[0][0]][terms[0][1]]  # in its own unit
            standard = [self._standard(v, n, own[v][n]) for v, n in terms]
            return torch.stack(standard).amax(0)

        terms = {name: [(view, name) for view in own if name in own[view]] for name in SCORES}
        terms["default"] = [(term.view, term.score) for term in self.default]
        return {name: joined(parts) for name, parts in terms.items() if parts}

    def heat(self, evidence: Mapping[View, Evidence]) -> Tensor | None:
        """From the feature map if there is one, or else from the pixels. Rows have none."""
        for view in ("map", "pixels"):
            if view in self.ensembles:
                return self.ensembles[view].heat(evidence[view])
        return None

    def _scale(self, view: View, name: str) -> Tensor:
        return self.scales[list(self.ensembles).index(view), SCORES.index(name)]

    def _standard(self, view: View, name: str, values: Tensor) -> Tensor:
        scale = self._scale(view, name)
        return (values - scale[0]) / scale[1]
