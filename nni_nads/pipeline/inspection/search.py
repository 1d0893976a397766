"""The first stage: learn p(a) over where and how to look, and choose the members from it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import cycle, islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...detection.spaces import find_space
from ...detection.spec import PHOTO, MemberSpec
from ...progress import Watcher
from ...report.board import Board
from ...search.distribution import ArchitectureDistribution
from ...settings import Settings
from ...training.batches import NormalExamples
from ...views.rows import Rows
from ..job import Job
from ..plan import InspectionPlan, Plan
from ..run import SEARCH, Run
from ..search import search, unsearched
from .features import FeatureCache
from .judging import PLAIN, Jury, Maps, choices_of, cost, deep_layers, departures, try_densities

_DRAWS = 24  # from p(a), for each place in the ensemble

Judge = Callable[[Sequence[MemberSpec]], np.ndarray]  # a set's log-likelihood of each label


class _Labels(Rows):
    """The space's examples, which are exact."""

    def training_noise(self, sample: Any) -> Any:
        return _unchanged


def _unchanged(x: Tensor, generator: torch.Generator) -> Tensor:
    return x


def search_where(run: Run, plan: Plan, watch: Watcher) -> dict[str, Any]:
    own = plan.inspection
    assert own is not None
    settings, choices = own.search, choices_of(own)
    uniform = ArchitectureDistribution(choices)
    result = unsearched(uniform)
    generator = torch.Generator().manual_seed(run.seed(SEARCH, "members"))
    if settings.strategy == "uniform":
        members = [MemberSpec(**uniform.sample(generator)) for _ in range(settings.members)]
    elif settings.strategy == "fixed" or not plan.validation:
        members = fixed_members(own, settings.members)
    else:
        members, result = _searched(run, plan, own, generator, watch)
    with Board(run.tensorboard / SEARCH / PHOTO) as board:
        probabilities = ArchitectureDistribution.from_json(result["distribution"]).probabilities
        board.choices(probabilities, [str(member) for member in members])
    return result | {"members": [member.model_dump() for member in members]}


def fixed_members(plan: InspectionPlan, count: int) -> list[MemberSpec]:
    """What serves best with no search: remembered patches of the deeper layers, at every scale."""
    sights = product(deep_layers(plan), reversed(plan.scales))
    return [
        MemberSpec.model_validate({"scale": scale, "layer": layer, **PLAIN})
        for layer, scale in islice(cycle(sights), count)
    ]


def _searched(
    run: Run, plan: Plan, own: InspectionPlan, generator: torch.Generator, watch: Watcher
) -> tuple[list[MemberSpec], dict[str, Any]]:
    cache, settings, choices = FeatureCache(run, plan), own.search, choices_of(own)
    jury = Jury.of(cache.judged())
    tried = try_densities(run, cache, jury, watch)

    @lru_cache(maxsize=12)
    def ready(member: MemberSpec) -> Maps:
        maps = tried[member.scale, member.layer, member.context, member.base]
        return jury.ready(maps, member.pooling)

    def scores(members: Sequence[MemberSpec]) -> np.ndarray:
        return jury.scores([ready(m) for m in members], [m.scale for m in members])

    def price(members: Sequence[MemberSpec]) -> float:
        return cost(own, members) + jury.doubt * sum(departures(own, m) for m in members)

    def judge(members: Sequence[MemberSpec]) -> np.ndarray:
        return jury.log_likelihoods(scores(members)) - price(members)

    architectures = [dict(zip(choices, names, strict=True)) for names in product(*choices.values())]
    everyone = [MemberSpec.model_validate(architecture) for architecture in architectures]
    columns = [(scores([m]), jury.labels, jury.weights, price([m])) for m in everyone]
    table = torch.tensor(np.array([np.broadcast_arrays(*column) for column in columns])).float()
    table = table.permute(2, 0, 1).unflatten(1, [len(names) for names in choices.values()])

    rows = range(len(table))
    examples = NormalExamples(table.contiguous(), rows, _Labels(shape=(1,)))
    job = Job(run, SEARCH, PHOTO, settings, examples, rows, watch)
    torch.manual_seed(job.seed())
    result = search(job, find_space(settings.space)(choices))
    # A choice with one candidate is none to NNI.
    learned = ArchitectureDistribution(choices).to_json() | result["distribution"]
    distribution = ArchitectureDistribution.from_json(learned)
    result["distribution"] = learned
    if settings.strategy != "nads":  # DARTS gives one architecture, and so seeds of that one
        return [MemberSpec(**distribution.mode)] * settings.members, result

    log_p = torch.stack([distribution.log_prob(a) for a in architectures])
    chosen = choose_set(everyone, log_p, settings, judge, generator)
    fixed = fixed_members(own, settings.members)
    gains = judge(chosen) - judge(fixed)
    # On made flaws alone, the best of many draws must win by more than chance would give.
    is_better = gains.mean() > 0 if cache.judged()["known"] else Jury.is_gain(gains)
    members = chosen if is_better else fixed
    record = {"gain_over_fixed": float(gains.mean()), "drawn": [m.model_dump() for m in chosen]}
    return members, result | record


def choose_set(
    everyone: Sequence[MemberSpec],
    log_p: Tensor,
    settings: Settings,
    judge: Judge,
    generator: torch.Generator,
) -> list[MemberSpec]:
    """Add, again and again, the draw from p(a) that serves the set best.

    Members differ in their scale or layer while any is left: made outliers can mislead, and
    members that all look alike would all be misled.
    """
    sights = {(member.scale, member.layer) for member in everyone}
    chosen: list[MemberSpec] = []
    while len(chosen) < settings.members:
        this_round = chosen[len(chosen) - len(chosen) % len(sights) :]
        unused = sights - {(member.scale, member.layer) for member in this_round}
        if not chosen and settings.smallest_defect is not None:  # which only the finest scale sees
            unused = {sight for sight in unused if sight[0] == max(sights)[0]}
        open_ = [k for k, member in enumerate(everyone) if (member.scale, member.layer) in unused]
        p = log_p[open_].softmax(0).clamp_min(1e-30)
        draws = torch.multinomial(p, min(_DRAWS, len(p)), generator=generator).tolist()
        candidates = [everyone[open_[draw]] for draw in draws]
        chosen.append(max(candidates, key=lambda member: judge([*chosen, member]).mean()))
    return chosen
