"""All of a detector's ensembles as one module, from features to joined scores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ..densities.base import Output
from ..extractors import Extractor
from ..extractors.extraction import Features
from ..extractors.frame import FIGURES, FRAME
from ..scores import Evidence
from ..scores.local import Local
from ..tensors import under
from .corrections import AcceptedItems
from .ensemble import Ensemble
from .kinds import Kinds
from .member import Member, outputs_of
from .spec import DetectorSpec, Term


class Prediction(NamedTuple):
    """All that one pass tells of a batch."""

    scores: dict[str, Tensor]  # raw, by name; higher is more unusual
    heat: Tensor | None  # (batch, height, width), in deviations above normal items
    embedding: Tensor  # (batch, length), in which the nearest normal items are found
    log_likelihoods: dict[str, Tensor]  # (batch, members), by ensemble
    kind: Tensor  # (batch,)
    figures: dict[str, Tensor]  # its "distance" from that kind, and those of its frame


class Scorer(nn.Module):
    """The first member's extractor gives the embedding, and the first grid gives the heat."""

    ensembles: Mapping[str, Ensemble]

    def __init__(
        self,
        ensembles: Mapping[str, Ensemble],
        default: Sequence[Term],
        extractors: Mapping[str, Extractor],
    ) -> None:
        super().__init__()
        self.add_module("ensembles", nn.ModuleDict(ensembles))
        self.extractors = extractors
        self.accepted: AcceptedItems | None = None
        self.kinds: Kinds | None = None
        self.terms = {"default": list(default)}
        for name, ensemble in ensembles.items():
            for score in ensemble.scores:
                self.terms.setdefault(score, []).append(Term(ensemble=name, score=score))

    @classmethod
    def restore(cls, spec: DetectorSpec, state: Mapping[str, Tensor]) -> Self:
        """From its `state_dict`."""
        ensembles = {
            name: Ensemble.restore(own, spec.input.extractors, under(f"ensembles.{name}.", state))
            for name, own in spec.ensembles.items()
        }
        self = cls(ensembles, spec.default, spec.input.extractors)
        if accepted := under("accepted.", state):
            self.accepted = AcceptedItems(**accepted)
        if kinds := under("kinds.", state):
            self.kinds = Kinds(**kinds)
        self.load_state_dict(state)  # refuses tensors that are missing or left over
        return self

    @property
    def members(self) -> list[Member]:
        return [member for ensemble in self.ensembles.values() for member in ensemble.members]

    @property
    def kind_count(self) -> int:
        return 1 if self.kinds is None else len(self.kinds)

    def use_bfloat16(self, is_used: bool) -> None:
        for ensemble in self.ensembles.values():
            for flow in ensemble.flows:
                flow.is_bfloat16 = is_used

    def forward(
        self, features: Iterable[Features], without: Sequence[int] = (), maps: Sequence[Tensor] = ()
    ) -> Prediction:
        """If the members' `maps` are known, the first one's features and the frame's are enough."""
        descriptions = []

        def described() -> Iterator[Features]:  # they can be gone through only once
            for own in features:
                descriptions.extend(self.describe(own))
                yield own

        outputs = outputs_of(() if maps else self.members, described(), without)
        return self.predict(outputs or list(map(Output, maps)), torch.stack(descriptions).mean(0))

    def describe(self, features: Features) -> list[Tensor]:
        """A tile's embedding, followed by its frame's figures. Only one scale's tiles have them."""
        first = self.members[0].spec
        if features.tile.scale != first.scale:
            return []
        names = [first.extractor, *self.extractors.keys() & {FRAME}]
        return [torch.cat([self.extractors[k].embed(features.grids[k]) for k in names], dim=1)]

    def predict(self, outputs: Sequence[Output], description: Tensor) -> Prediction:
        """Given the output of each of the `members`."""
        embedding, figures, kind = description, {}, torch.zeros_like(description[:, 0]).long()
        if FRAME in self.extractors:
            embedding, frame = description[:, : -len(FIGURES)], description[:, -len(FIGURES) :]
            figures = dict(zip(FIGURES, frame.unbind(1), strict=True))
        if self.kinds is not None:
            kind, figures["distance"] = self.kinds(embedding)
            outputs = self.kinds.levelled(outputs, kind)
        left = iter(outputs)
        evidence = {k: e(list(islice(left, len(e.members)))) for k, e in self.ensembles.items()}
        scores, heat = self._joined(evidence), self._heat(evidence)
        if self.kinds is not None and heat is not None:
            gain, offset = self.kinds.heat[kind][..., None, None].unbind(1)
            heat = gain * heat + offset
        if self.accepted is not None:
            scores["default"] = self.accepted(embedding, scores["default"])
        log_likelihoods = {name: own.log_likelihoods for name, own in evidence.items()}
        return Prediction(scores, heat, embedding, log_likelihoods, kind, figures)

    def _joined(self, evidence: Mapping[str, Evidence]) -> dict[str, Tensor]:
        """A score of several terms is the largest of them, each on the scale of normal items."""
        values = {
            (name, score): fitted(evidence[name])
            for name, ensemble in self.ensembles.items()
            for score, fitted in ensemble.scores.items()
        }

        def standardised(term: Term) -> Tensor:
            centre, spread = self.ensembles[term.ensemble].scores[term.score].scale
            return (values[term.ensemble, term.score] - centre) / spread - term.offset

        def joined(terms: Sequence[Term]) -> Tensor:
            if len(terms) == 1:
                return values[terms[0].ensemble, terms[0].score]  # in its own unit
            return torch.stack([standardised(term) for term in terms]).amax(0)

        return {name: joined(terms) for name, terms in self.terms.items()}

    def _heat(self, evidence: Mapping[str, Evidence]) -> Tensor | None:
        for name, ensemble in self.ensembles.items():
            for fitted in ensemble.scores.values():
                if isinstance(fitted.score, Local):
                    return fitted.score.heat(evidence[name], fitted.state)
        return None
