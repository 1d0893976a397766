"""All views' ensembles and scores as one tensor graph, from examples to joined scores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import hardware
from ..scores import Evidence, Score, State
from ..scores.local import Local
from ..views.observer import Examples
from .accepted import Accepted
from .ensemble import Ensemble
from .inspector import Inspector
from .spec import PHOTO, WHOLE, DetectorSpec, Term
from .storage import under
from .whole import WholeEnsemble

FORGOTTEN = "forgotten"  # among a photo's examples: the groups that the memories leave out


class Findings(NamedTuple):
    """All that one pass tells of a batch."""

    scores: dict[str, Tensor]  # by name; higher is more unusual
    heat: Tensor | None  # (batch, height, width), in deviations above the usual
    embedding: Tensor  # (batch, length), in which the nearest normal items are found
    log_likelihoods: dict[str, Tensor]  # (batch, members), by view


class FittedScore(nn.Module):
    """One score on one view, with what it learned from the validation items."""

    scale: Tensor  # its centre and its spread on them

    def __init__(self, score: Score, state: State, scale: Tensor) -> None:
        super().__init__()
        self.score, self.keys = score, list(state)
        self.register_buffer("scale", scale)
        for key, tensor in state.items():
            self.register_buffer(f"state_{key}", tensor)

    @classmethod
    def fit(cls, score: Score, normal: Evidence) -> "FittedScore":
        state = score.fit(normal)
        return cls(score, state, score.scale(normal, state))

    @property
    def state(self) -> State:
        return {key: getattr(self, f"state_{key}") for key in self.keys}

    def forward(self, evidence: Evidence) -> Tensor:
        return self.score.forward(evidence, self.state).double()


class Scorer(nn.Module):
    """The first view gives the embedding, and the first with positions gives the heat."""

    def __init__(
        self,
        ensembles: Mapping[str, Ensemble],
        scores: Mapping[str, Mapping[str, FittedScore]],
        default: Sequence[Term],
        inspector: Inspector | None = None,
        whole: WholeEnsemble | None = None,
        region: str | None = None,
    ) -> None:
        super().__init__()
        self.inspector, self.whole = inspector, whole
        self.region = region
        self.accepted: Accepted | None = None
        self.ensembles = dict(ensembles)
        self.scores = {view: dict(own) for view, own in scores.items()}
        # The same again as torch's containers, which name the stored tensors but lose the types.
        self.flows = nn.ModuleDict(ensembles)
        self.fitted = nn.ModuleDict({view: nn.ModuleDict(own) for view, own in scores.items()})
        self.terms = {"default": list(default)}
        for view, own in scores.items():
            for name in own:
                self.terms.setdefault(name, []).append(Term(view=view, score=name))

    @classmethod
    def restore(cls, spec: DetectorSpec, tensors: Mapping[str, Tensor]) -> "Scorer":
        """From a stored `state_dict`."""
        ensembles, scores = {}, {}
        bfloat16 = hardware.uses_bfloat16(spec.input.precision)
        for name, view in spec.input.views.items():
            own, flows = spec.ensembles[name], under(f"flows.{name}.", tensors)
            members = [under(f"members.{i}.", flows) for i in range(len(own.architectures))]
            ensembles[name] = Ensemble(own, view, members, flows["noise"], bfloat16)
        for name, part in spec.parts.items():
            stored = {key: under(f"fitted.{name}.{key}.", tensors) for key in part.scores}
            scores[name] = {
                key: FittedScore(score, under("state_", stored[key]), stored[key]["scale"])
                for key, score in part.scores.items()
            }
        inspector = None
        if spec.inspection is not None:
            inspector = Inspector.restore(spec.inspection, under("inspector.", tensors))
        whole = WholeEnsemble.restore(spec.whole, under("whole.", tensors)) if spec.whole else None
        scorer = cls(ensembles, scores, spec.default, inspector, whole, spec.input.reading.region)
        if accepted := under("accepted.", tensors):
            scorer.accepted = Accepted(**accepted)
        scorer.load_state_dict(tensors)  # refuses tensors that are left over
        return scorer

    def forward(self, examples: Examples) -> Findings:
        evidence = {view: ensemble(examples[view]) for view, ensemble in self.ensembles.items()}
        if self.whole is not None:
            evidence[WHOLE] = self.whole(examples[self.whole.spec.view])
        if self.inspector is None:
            first = next(iter(self.ensembles))
            embedding = self.ensembles[first].view.embed(examples[first])
        else:
            forgotten = examples.get(FORGOTTEN, ())
            evidence[PHOTO], embedding = self.inspector(examples[PHOTO], forgotten)
        scores = self.joined(evidence)
        if self.accepted is not None:
            scores["default"] = self.accepted(embedding, scores["default"])
        return Findings(
            scores,
            self.heat(evidence),
            embedding,
            {view: own.log_likelihoods for view, own in evidence.items()},
        )

    def joined(self, evidence: Mapping[str, Evidence]) -> dict[str, Tensor]:
        """A score of several terms is the largest of them, each on the scale of normal items."""
        values = {
            (view, name): score(evidence[view])
            for view, own in self.scores.items()
            for name, score in own.items()
        }

        def standard(term: Term) -> Tensor:
            scale = self.scores[term.view][term.score].scale
            return (values[term.view, term.score] - scale[0]) / scale[1] - term.handicap

        def joined(terms: Sequence[Term]) -> Tensor:
            if len(terms) == 1:
                return values[terms[0].view, terms[0].score]  # in its own unit
            return torch.stack([standard(term) for term in terms]).amax(0)

        return {name: joined(terms) for name, terms in self.terms.items()}

    def heat(self, evidence: Mapping[str, Evidence]) -> Tensor | None:
        for view, own in self.scores.items():
            for fitted in own.values():
                if isinstance(fitted.score, Local):
                    return fitted.score.heat(evidence[view], fitted.state)
        return None
