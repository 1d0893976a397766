"""Learning p(a) from a jury's labels, and choosing a set of members from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Generator, Tensor

from ..detection.spaces import find_space
from ..detection.spec import MemberSpec, WholeMember
from ..progress import Watcher
from ..report.board import Board
from ..search.distribution import ArchitectureDistribution
from ..settings import Settings
from ..training.batches import NormalExamples
from ..views.rows import Rows
from .job import Job
from .jury import Jury
from .run import SEARCH, Run
from .search import search, unsearched

Member = TypeVar("Member", MemberSpec, WholeMember)

_DRAWS = 24  # from p(a), for each change to the ensemble


@dataclass
class Trial(Generic[Member]):
    """How any set of members fares before a jury."""

    jury: Jury
    scores: Callable[[Sequence[Member]], np.ndarray]  # of each judged item
    price: Callable[[Sequence[Member]], float]  # in nats an item
    admits: Callable[[Member], bool] = lambda member: True  # into the ensemble

    def log_likelihoods(self, members: Sequence[Member]) -> np.ndarray:
        return self.jury.log_likelihoods(self.scores(members)) - self.price(members)

    def prefers(self, new: Sequence[Member], old: Sequence[Member]) -> bool:
        """The best of many draws must win by more than chance would give. Known defects cannot
        mislead as made flaws do, so with them half the margin will do.
        """
        gains = self.log_likelihoods(new) - self.log_likelihoods(old)
        return Jury.is_gain(gains, errors=1 if self.jury.has_known else 2)


@dataclass
class Bargain(Generic[Member]):
    """A cheaper set, which no single change would lead to."""

    members: list[Member]
    sees_all: bool  # whether every pixel still reaches it

    def beats(self, other: list[Member], trial: Trial[Member]) -> bool:
        """If it sees all, it wins among equals. If not, it must win by more than chance would
        give, even with known defects: a few cannot vouch for a coarser scale.
        """
        gains = trial.log_likelihoods(self.members) - trial.log_likelihoods(other)
        return not Jury.is_gain(-gains) if self.sees_all else Jury.is_gain(gains)


@dataclass
class Contest(Generic[Member]):
    name: str  # which its files and curves go by
    settings: Settings
    kind: type[Member]
    choices: dict[str, list[str]]
    fixed: list[Member]  # what serves best with no search; the ensemble has as many members
    trial: Callable[[], Trial[Member]] | None  # None where no items are left to judge by
    cheaper: Sequence[Bargain[Member]] = ()

    def hold(self, run: Run, watch: Watcher) -> dict[str, Any]:
        """The search's result, with its "distribution" and its "members"."""
        uniform = ArchitectureDistribution(self.choices)
        generator = torch.Generator().manual_seed(run.seed(SEARCH, "members"))
        members, result = self.fixed, unsearched(uniform)
        if self.settings.strategy == "uniform":
            members = [self.kind(**uniform.sample(generator)) for _ in self.fixed]
        elif self.settings.strategy != "fixed" and self.trial is not None:
            members, result = self._searched(self.trial(), run, generator, watch)
        board = Board(run.tensorboard / SEARCH / self.name)
        probabilities = ArchitectureDistribution.from_json(result["distribution"]).probabilities
        board.choices(probabilities, [str(member) for member in members])
        return result | {"members": [member.model_dump() for member in members]}

    def _searched(
        self, trial: Trial[Member], run: Run, generator: Generator, watch: Watcher
    ) -> tuple[list[Member], dict[str, Any]]:
        choices, jury = self.choices, trial.jury
        architectures = [dict(zip(choices, own, strict=True)) for own in product(*choices.values())]
        everyone = [self.kind.model_validate(architecture) for architecture in architectures]
        columns = [
            (trial.scores([m]), jury.labels, jury.weights, trial.price([m])) for m in everyone
        ]
        table = torch.tensor(np.array([np.broadcast_arrays(*column) for column in columns])).float()
        table = table.permute(2, 0, 1).unflatten(1, [len(names) for names in choices.values()])

        rows = range(len(table))
        examples = NormalExamples(table.contiguous(), rows, _Labels(shape=(1,)))
        job = Job(run, SEARCH, self.name, self.settings, examples, rows, watch)
        torch.manual_seed(job.seed())
        result = search(job, find_space(self.settings.space)(choices))
        # A choice with one candidate is none to NNI.
        result["distribution"] = (
            ArchitectureDistribution(choices).to_json() | result["distribution"]
        )
        distribution = ArchitectureDistribution.from_json(result["distribution"])
        if self.settings.strategy != "nads":  # DARTS gives one architecture, and so seeds of that
            return [self.kind(**distribution.mode)] * len(self.fixed), result

        log_p = torch.stack([distribution.log_prob(a) for a in architectures])
        members = self.fixed
        for bargain in self.cheaper:
            members = bargain.members if bargain.beats(members, trial) else members
        members = improved(members, everyone, log_p, trial, generator, self.settings)
        gains = trial.log_likelihoods(members) - trial.log_likelihoods(self.fixed)
        return members, result | {"gain_over_fixed": float(gains.mean())}


def improved(
    members: list[Member],
    everyone: Sequence[Member],
    log_p: Tensor,
    trial: Trial[Member],
    generator: Generator,
    settings: Settings,
) -> list[Member]:
    """Again and again, the draw from p(a) that serves the set best takes the weakest one's place.

    No two members have the same sight and base density: made outliers can mislead, and members
    that all look alike would all be misled.
    """
    finest = max(member.scale for member in members)

    def merit(own: list[Member]) -> float:
        if settings.smallest_defect and all(member.scale < finest for member in own):
            return -math.inf  # no other scale sees it
        return float(trial.log_likelihoods(own).mean())

    for _ in members:
        twins = {(m.sight, m.base): m for m in members}
        open_ = [k for k, new in enumerate(everyone) if new not in members and trial.admits(new)]
        p = log_p[open_].softmax(0).clamp_min(1e-30)
        draws = torch.multinomial(p, min(_DRAWS, len(p)), generator=generator).tolist()
        sets = [
            [m for m in members if m != twins.get((new.sight, new.base))] + [new]
            for new in (everyone[open_[draw]] for draw in draws)
        ]
        best = max(sets, key=merit)
        if len(best) > len(members):
            best = max((best[:k] + best[k + 1 :] for k in range(len(best))), key=merit)
        if len(best) == len(members) and trial.prefers(best, members):
            members = best
    return members


class _Labels(Rows):
    """The space's examples, which are exact."""

    def training_noise(self, sample: Any) -> Any:
        return _unchanged


def _unchanged(x: Tensor, generator: Generator) -> Tensor:
    return x
