"""All of a detector's ensembles as one module, from features to raw scores."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ..common.tensors import under
from ..extractors.frame import FIGURES, FRAME
from ..inspection.corrections import AcceptedItems
from ..inspection.ensemble import PatchEnsemble
from ..inspection.kinds import Kinds
from ..inspection.member import Maps, Member, stitched_maps
from ..inspection.reading import Batch, Features
from ..method.ensemble import FlowEnsemble, FlowEnsembleSpec
from ..scores import Evidence
from ..scores.ensemble import ScoredEnsemble
from ..scores.local import Local
from .spec import DetectorSpec, Term


class RawScores(NamedTuple):
    """The outputs of one pass over a batch, before any threshold is applied."""

    scores: dict[str, Tensor]  # (batch,), by name; higher is more unusual
    heat: Tensor | None  # (batch, height, width), in deviations above normal items
    embedding: Tensor  # (batch, length), in which the nearest normal items are found
    log_likelihoods: dict[str, Tensor]  # (batch, members), by ensemble
    kind: Tensor  # (batch,)
    figures: dict[str, Tensor]  # its "distance" from that kind, and those of its frame


class Scorer(nn.Module):
    """Runs the flows and the memory banks, and joins their scores."""

    ensembles: Mapping[str, ScoredEnsemble]

    def __init__(self, spec: DetectorSpec, ensembles: Mapping[str, ScoredEnsemble]) -> None:
        super().__init__()
        self.add_module("ensembles", nn.ModuleDict(ensembles))
        self.extractors, self.describing = spec.input.extractors, spec.describing
        self.flows = {k: e for k, e in ensembles.items() if isinstance(e, FlowEnsemble)}
        self.banks = {k: e for k, e in ensembles.items() if isinstance(e, PatchEnsemble)}
        self.accepted: AcceptedItems | None = None
        self.kinds: Kinds | None = None
        self.terms = {"default": spec.default}
        for name, ensemble in ensembles.items():
            for score in ensemble.scores:
                self.terms.setdefault(score, []).append(Term(ensemble=name, score=score))

    @classmethod
    def restore(cls, spec: DetectorSpec, state: Mapping[str, Tensor]) -> Self:
        """Build the scorer that had this `state_dict`."""
        ensembles: dict[str, ScoredEnsemble] = {}
        for name, ensemble in spec.ensembles.items():
            tensors = under(f"ensembles.{name}.", state)
            if isinstance(ensemble, FlowEnsembleSpec):
                ensembles[name] = FlowEnsemble.restore(
                    ensemble, spec.input.extractors[name], tensors
                )
            else:
                ensembles[name] = PatchEnsemble.restore(ensemble, tensors)
        self = cls(spec, ensembles)
        if accepted := under("accepted.", state):
            self.accepted = AcceptedItems(**accepted)
        if kinds := under("kinds.", state):
            self.kinds = Kinds(**kinds)
        self.load_state_dict(state)  # refuses tensors that are missing or left over
        return self

    @property
    def members(self) -> list[Member]:
        """The members that score patches. A detector has at most one ensemble of those."""
        return [member for ensemble in self.banks.values() for member in ensemble.members]

    @property
    def kind_count(self) -> int:
        return 1 if self.kinds is None else len(self.kinds)

    def forward(self, batch: Batch) -> RawScores:
        descriptions, evidence = [], {}

        def tiles() -> Iterator[Features]:  # they can be gone through only once
            for features in batch.features:
                descriptions.extend(self.describe(features))
                evidence.update({k: flows(features.grids[k]) for k, flows in self.flows.items()})
                yield features

        maps = stitched_maps(() if batch.maps else self.members, tiles(), batch.without)
        description = torch.stack(descriptions).mean(0)
        return self.joined(evidence, maps or list(map(Maps, batch.maps)), description)

    def describe(self, features: Features) -> list[Tensor]:
        """Return a tile's embedding and its frame's brightness and contrast, at one scale only."""
        scale, extractor = self.describing
        if features.tile.scale != scale:
            return []
        names = [extractor, *self.extractors.keys() & {FRAME}]
        return [torch.cat([self.extractors[k].embed(features.grids[k]) for k in names], dim=1)]

    def joined(
        self, of_flows: Mapping[str, Evidence], maps: Sequence[Maps], description: Tensor
    ) -> RawScores:
        """Score a batch, given the flows' evidence and the maps of the other `members`."""
        embedding, figures, kind = description, {}, torch.zeros_like(description[:, 0]).long()
        if FRAME in self.extractors:
            (count,) = self.extractors[FRAME].shape
            embedding, frame = description[:, :-count], description[:, -count:]
            figures = dict(zip(FIGURES, frame.unbind(1), strict=False))
        if self.kinds is not None:
            kind, figures["distance"] = self.kinds(embedding)
            maps = self.kinds.levelled(maps, kind)
        evidence = {**of_flows, **{name: banks(maps) for name, banks in self.banks.items()}}
        scores, heat = self._scores(evidence), self._heat(evidence)
        if self.kinds is not None and heat is not None:
            gain, offset = self.kinds.heat[kind][..., None, None].unbind(1)
            heat = gain * heat + offset
        if self.accepted is not None:
            scores["default"] = self.accepted(embedding, scores["default"])
        log_likelihoods = {name: found.log_likelihoods for name, found in evidence.items()}
        return RawScores(scores, heat, embedding, log_likelihoods, kind, figures)

    def _scores(self, evidence: Mapping[str, Evidence]) -> dict[str, Tensor]:
        """Compute every score. One of several terms is the largest of them, once standardised."""
        values = {
            (name, score): fitted(evidence[name])
            for name, ensemble in self.ensembles.items()
            for score, fitted in ensemble.scores.items()
        }

        def standardised(term: Term) -> Tensor:
            centre, spread = self.ensembles[term.ensemble].scores[term.score].scale
            return (values[term.ensemble, term.score] - centre) / spread - term.offset

        def largest(terms: Sequence[Term]) -> Tensor:
            if len(terms) == 1:
                return values[terms[0].ensemble, terms[0].score]  # in its own unit
            return torch.stack([standardised(term) for term in terms]).amax(0)

        return {name: largest(terms) for name, terms in self.terms.items()}

    def _heat(self, evidence: Mapping[str, Evidence]) -> Tensor | None:
        """Return the heat of the first ensemble that has any."""
        for name, ensemble in self.ensembles.items():
            for fitted in ensemble.scores.values():
                if isinstance(fitted.score, Local):
                    return fitted.score.heat(evidence[name], fitted.state)
        return None
