"""An ensemble: from its members' outputs to evidence, and from that to named scores."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ..densities.base import Output
from ..densities.flow import FlowDensity
from ..extractors import Extractor
from ..scores import Evidence, Score, State
from ..tensors import under
from .background import dimmed
from .corrections import corrected
from .heat import resampled, with_surround
from .member import Member
from .pooling import moments_of, peak
from .spec import EnsembleSpec


class FittedScore(nn.Module):
    """A score, with what it learned from normal items."""

    scale: Tensor  # its centre and its spread on them

    def __init__(self, score: Score, state: State, scale: Tensor) -> None:
        super().__init__()
        self.score, self.keys = score, list(state)
        self.register_buffer("scale", scale)
        for key, tensor in state.items():
            self.register_buffer(f"state_{key}", tensor)

    @classmethod
    def fit(cls, score: Score, normal: Evidence) -> Self:
        state = score.fit(normal)
        return cls(score, state, score.scale(normal, state))

    @property
    def state(self) -> State:
        return {key: getattr(self, f"state_{key}") for key in self.keys}

    def forward(self, evidence: Evidence) -> Tensor:
        return self.score.forward(evidence, self.state).double()


class Ensemble(nn.Module):
    members: Sequence[Member]
    scores: dict[str, FittedScore]
    weights: Tensor
    background: Tensor | None

    def __init__(self, spec: EnsembleSpec, members: Sequence[Member]) -> None:
        super().__init__()
        self.spec = spec
        self.add_module("members", nn.ModuleList(members))
        self.add_module("scores", nn.ModuleDict())
        weights = torch.tensor(spec.weights, dtype=torch.float64)
        self.register_buffer("weights", weights, persistent=False)
        background = torch.tensor(spec.background) if spec.background else None
        self.register_buffer("background", background, persistent=False)
        self.requires_grad_(False).eval()

    @classmethod
    def restore(
        cls, spec: EnsembleSpec, extractors: Mapping[str, Extractor], state: Mapping[str, Tensor]
    ) -> Self:
        """From its `state_dict`."""
        members = [
            Member.restore(own, extractors[own.extractor], under(f"members.{k}.", state))
            for k, own in enumerate(spec.members)
        ]
        self = cls(spec, members)
        for name, score in spec.scores.items():
            own = under(f"scores.{name}.", state)
            self.scores[name] = FittedScore(score, under("state_", own), own["scale"])
        return self

    def fit(self, normal: Sequence[Sequence[Output]]) -> None:
        """Learn from the members' outputs on batches of normal items that they never saw."""
        for member, outputs in zip(self.members, zip(*normal, strict=True), strict=True):
            if outputs[0].log_likelihood is None:  # an exact likelihood keeps its nats
                maps = [own.nll for own in outputs]
                member.moments = moments_of(maps, member.spec.pooling, member.spec.weight)
        evidence = Evidence.join([self(outputs) for outputs in normal])
        for name, score in self.spec.scores.items():
            self.scores[name] = FittedScore.fit(score, evidence)

    @property
    def flows(self) -> list[FlowDensity]:
        return [own.density for own in self.members if isinstance(own.density, FlowDensity)]

    def forward(self, outputs: Sequence[Output]) -> Evidence:
        pairs = list(zip(self.members, outputs, strict=True))
        log_likelihoods, statistics = zip(*(_summary(*pair) for pair in pairs), strict=True)
        # Corrections touch only what they cannot raise, so that its calibration still holds.
        maps = [(member, corrected(member, output)) for member, output in pairs]
        scales = [member.spec.scale for member in self.members]
        sights = [member.spec.sight for member in self.members]
        heats = [min(1, member.spec.weight) * member.standardised(x) for member, x in maps]
        return Evidence(
            log_likelihoods=torch.stack(log_likelihoods, dim=1),
            statistics=torch.stack(statistics, dim=1),
            anomaly_map=self._mean_map(heats, scales),
            peak=peak([member.pooled(x) for member, x in maps], sights, self.spec.hottest),
            weights=self.weights,
            dimensions=self.dimensions,
        )

    @property
    def dimensions(self) -> int:
        """That a log-likelihood is summed over."""
        return torch.Size(self.flows[0].shape).numel() if self.flows else 1

    def _mean_map(self, maps: Sequence[Tensor], scales: Sequence[int]) -> Tensor:
        finest = maps[scales.index(max(scales))].shape[1:]
        pairs = zip(maps, scales, strict=True)
        mean = torch.stack(
            [x if s == max(scales) else resampled(x, finest) for x, s in pairs]
        ).mean(0)
        if self.background is not None:
            mean = dimmed(mean, self.background)
        if (heat := self.spec.heat) is None:
            return mean
        return resampled(with_surround(mean, heat) if heat.surround else mean, heat.size)


def _summary(member: Member, output: Output) -> tuple[Tensor, Tensor]:
    """A member's log-likelihood and statistics; see `Evidence`."""
    if output.log_likelihood is not None and output.statistics is not None:
        return output.log_likelihood, output.statistics
    z = member.standardised(output.nll)
    mean, maximum = z.mean((1, 2)).double(), z.amax((1, 2)).double()
    return -mean, torch.stack([mean, maximum], dim=1)[..., None]
