"""Learning p(a) from a jury's labels, and choosing a set of members from it."""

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

_DRAWS = 24  # from p(a), for each place in the ensemble


@dataclass
class Trial(Generic[Member]):
    """How any set of members fares before a jury."""

    jury: Jury
    scores: Callable[[Sequence[Member]], np.ndarray]  # of each judged item
    price: Callable[[Sequence[Member]], float]  # in nats an item

    def log_likelihoods(self, members: Sequence[Member]) -> np.ndarray:
        return self.jury.log_likelihoods(self.scores(members)) - self.price(members)


@dataclass
class Contest(Generic[Member]):
    name: str  # which its files and curves go by
    settings: Settings
    kind: type[Member]
    choices: dict[str, list[str]]
    fixed: list[Member]  # what serves best with no search; the ensemble has as many members
    trial: Callable[[], Trial[Member]] | None  # None where no items are left to judge by

    def hold(self, run: Run, watch: Watcher) -> dict[str, Any]:
        """The search's result, with its "distribution" and its "members"."""
        uniform = ArchitectureDistribution(self.choices)
        generator = torch.Generator().manual_seed(run.seed(SEARCH, "members"))
        members, result = self.fixed, unsearched(uniform)
        if self.settings.strategy == "uniform":
            members = [self.kind(**uniform.sample(generator)) for _ in self.fixed]
        elif self.settings.strategy != "fixed" and self.trial is not None:
            members, result = self._searched(self.trial(), run, generator, watch)
        with Board(run.tensorboard / SEARCH / self.name) as board:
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
        finest_first = self.settings.smallest_defect is not None  # which only that scale sees
        chosen = choose_set(
            everyone, log_p, len(self.fixed), trial.log_likelihoods, generator, finest_first
        )
        gains = trial.log_likelihoods(chosen) - trial.log_likelihoods(self.fixed)
        # On made flaws alone, the best of many draws must win by more than chance would give.
        is_better = gains.mean() > 0 if jury.has_known else Jury.is_gain(gains)
        record = {"gain_over_fixed": float(gains.mean()), "drawn": [m.model_dump() for m in chosen]}
        return chosen if is_better else self.fixed, result | record


def choose_set(
    everyone: Sequence[Member],
    log_p: Tensor,
    count: int,
    judge: Callable[[Sequence[Member]], np.ndarray],
    generator: Generator,
    finest_first: bool = False,
) -> list[Member]:
    """Add, again and again, the draw from p(a) that serves the set best.

    Members differ in what they see while any sight is left: made outliers can mislead, and
    members that all look alike would all be misled.
    """
    sights = {member.sight for member in everyone}
    chosen: list[Member] = []
    while len(chosen) < count:
        this_round = chosen[len(chosen) - len(chosen) % len(sights) :]
        unused = sights - {member.sight for member in this_round}
        if finest_first and not chosen:
            unused = {sight for sight in unused if sight[0] == max(sights)[0]}
        open_ = [k for k, member in enumerate(everyone) if member.sight in unused]
        p = log_p[open_].softmax(0).clamp_min(1e-30)
        draws = torch.multinomial(p, min(_DRAWS, len(p)), generator=generator).tolist()
        candidates = [everyone[open_[draw]] for draw in draws]
        chosen.append(max(candidates, key=lambda member: judge([*chosen, member]).mean()))
    return chosen


class _Labels(Rows):
    """The space's examples, which are exact."""

    def training_noise(self, sample: Any) -> Any:
        return _unchanged


def _unchanged(x: Tensor, generator: Generator) -> Tensor:
    return x
