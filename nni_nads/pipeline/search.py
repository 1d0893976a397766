"""The first stage: learn p(a) for each ensemble, by likelihood for flows and else by labels."""

from typing import Any

import numpy as np
import torch

from ..densities.spaces import find_space
from ..detection.spec import MemberSpec
from ..files import read_json, write_bytes
from ..progress import Watcher
from ..report.board import Board
from ..search.distribution import ArchitectureDistribution
from ..tensors import serialised
from ..training.batches import LabelledExamples
from .cache import FeatureCache
from .candidates import Candidates
from .job import Job, Result, once
from .plan import EnsemblePlan, build_space
from .row_cache import RowCache
from .run import SEARCH, Run
from .screening import Screening, screen
from .selection import cheapest_default, default_members, improved, merits


def search(cache: FeatureCache, name: str, watch: Watcher) -> Result:
    """The result holds the "distribution", and of a search by labels the "members" too."""
    ensemble = cache.plan.ensembles[name]
    if not ensemble.is_of_flows:
        return _by_labels(cache, name, ensemble, watch)
    assert isinstance(cache, RowCache)
    job = Job(cache.run, SEARCH, name, ensemble.settings, cache.examples(name), watch)
    torch.manual_seed(job.seed())
    space = build_space(job.settings, job.examples.shape)
    if not job.searches(space):
        return job.search(space)
    space.initialize(job.examples.sample())
    shared = list(space.state_dict())  # before a strategy adds its logits
    result, weights = job.search(space), space.state_dict()
    write_bytes(job.run.weights(SEARCH, name), serialised({key: weights[key] for key in shared}))
    return result


def learned_distribution(run: Run, name: str) -> ArchitectureDistribution:
    return ArchitectureDistribution.from_json(read_json(run.result(SEARCH, name))["distribution"])


def chosen_members(cache: FeatureCache, name: str) -> list[MemberSpec]:
    """Of flows, whose cells are drawn later, one stands for all."""
    if (ensemble := cache.plan.ensembles[name]).is_of_flows:
        return [ensemble.member()]
    return [MemberSpec(**own) for own in read_json(cache.run.result(SEARCH, name))["members"]]


def chosen_scales(cache: FeatureCache) -> list[int]:
    return sorted({own.scale for own in chosen_members(cache, next(iter(cache.plan.ensembles)))})


def screening(cache: FeatureCache, watch: Watcher) -> Screening:
    """The end of the first stage, once it is known what the members look at."""
    plan, members = cache.plan, chosen_members(cache, next(iter(cache.plan.ensembles)))
    cache.require(plan.references(scales := chosen_scales(cache)) + plan.calibration, scales, watch)
    result = once(
        cache.run, SEARCH, "screening", lambda: screen(cache, members, watch).model_dump()
    )
    return Screening.model_validate(result)


def _by_labels(cache: FeatureCache, name: str, ensemble: EnsemblePlan, watch: Watcher) -> Result:
    run, plan, strategy = cache.run, cache.plan, ensemble.settings.strategy
    generator = torch.Generator().manual_seed(run.seed(SEARCH, "members"))
    members, choices = default_members(ensemble, ensemble.scales), ensemble.choices
    uniform = ArchitectureDistribution({k: own for k, own in choices.items() if len(own) > 1})
    result: dict[str, Any] = {"seconds": 0.0, "distribution": uniform.to_json()}
    if strategy == "uniform":
        members = [ensemble.member(**uniform.sample(generator)) for _ in members]
    elif strategy != "fixed" and plan.validation:
        candidates, default = Candidates(cache, ensemble, watch), members
        job = Job(run, SEARCH, name, ensemble.settings, _table(ensemble, candidates), watch)
        torch.manual_seed(job.seed())
        result = job.search(find_space(job.settings.space)(choices))
        learned = ArchitectureDistribution.from_json(result["distribution"])
        if strategy == "nads":
            members = cheapest_default(plan, ensemble, candidates)
            members = improved(members, ensemble, learned, candidates, generator)
            gains = merits(candidates, members) - merits(candidates, default)
            result["gain_over_fixed"] = float(gains.mean())
        else:  # DARTS gives one architecture, and so seeds of that
            members = [ensemble.member(**learned.mode)] * len(members)
    if plan.input.tiling is None:  # each is fitted to all items, so a repeat would add nothing
        members = list(dict.fromkeys(members))
    probabilities = ArchitectureDistribution.from_json(result["distribution"]).probabilities
    Board(run.tensorboard / SEARCH / name).choices(probabilities, list(map(str, members)))
    return result | {"members": [member.model_dump() for member in members]}


def _table(ensemble: EnsemblePlan, candidates: Candidates) -> LabelledExamples:
    """Each labelled item under each architecture; see `DefectSpace`."""
    labels, columns = candidates.labels, []
    for architecture in ensemble.architectures():
        alone = [ensemble.member(**architecture)]
        column = (candidates.scores(alone), labels.signs, labels.weights, candidates.cost(alone))
        columns.append(np.broadcast_arrays(*column))
    table = torch.tensor(np.array(columns)).float().permute(2, 0, 1)
    return LabelledExamples(
        table.unflatten(1, list(map(len, ensemble.choices.values()))).contiguous()
    )
