"""The first stage: learn p(a) for each ensemble, by likelihood for flows and else by labels."""

import torch
from torch import Tensor

from ..densities.spaces import find_space
from ..detection.spec import MemberSpec, wanted_by
from ..extractors.colour import COLOUR
from ..files import read_json, write_bytes
from ..progress import Watcher
from ..report.board import Board
from ..search.distribution import ArchitectureDistribution
from ..tensors import serialised
from ..training.batches import LabelledExamples
from .cache import FeatureCache
from .candidates import Candidates
from .fitting import weighted
from .job import Job, Result, once
from .objective import Labels
from .plan import EnsemblePlan, build_space
from .prior import TEMPERATURE, prior_of
from .row_cache import RowCache
from .run import SEARCH, Run
from .screening import Screening, screen
from .strategies import Prior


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
    wanted = wanted_by(members)
    cache.require(plan.references(wanted) + plan.calibration, wanted, watch)
    result = once(
        cache.run, SEARCH, "screening", lambda: screen(cache, members, watch).model_dump()
    )
    return Screening.model_validate(result)


def _by_labels(cache: FeatureCache, name: str, ensemble: EnsemblePlan, watch: Watcher) -> Result:
    result = search_members(cache, name, ensemble, watch)
    probabilities = ArchitectureDistribution.from_json(result["distribution"]).probabilities
    members = [str(MemberSpec(**own)) for own in result["members"]]
    Board(cache.run.tensorboard / SEARCH / name).choices(probabilities, members)
    return result


def search_members(
    cache: FeatureCache, name: str, ensemble: EnsemblePlan, watch: Watcher
) -> Result:
    """The "distribution" over detectors, and the "members" of its likeliest."""
    run, plan, strategy = cache.run, cache.plan, ensemble.settings.strategy
    distribution, count = prior_of(plan, ensemble)
    result: Result = {"seconds": 0.0}
    if strategy == "uniform":
        distribution = ArchitectureDistribution(distribution.values)
    elif strategy != "fixed" and plan.validation:
        candidates = Candidates(cache, ensemble, watch)
        result = update_prior(
            run, name, ensemble, distribution, count, candidates.table(), candidates.labels, watch
        )
        distribution = ArchitectureDistribution.from_json(result["distribution"])
    generator = torch.Generator().manual_seed(run.seed(SEARCH, "members"))
    chosen = distribution.sample(generator) if strategy == "uniform" else distribution.mode
    # The first one's features also say which photos are alike, as colour alone would not.
    members = sorted(ensemble.members(chosen, count), key=lambda own: own.extractor == COLOUR)
    if plan.input.tiling is None:
        members = list(dict.fromkeys(members))
    return result | {
        "distribution": distribution.to_json(),
        "members": [member.model_dump() for member in weighted(cache, members)],
    }


def update_prior(
    run: Run,
    name: str,
    ensemble: EnsemblePlan,
    prior: ArchitectureDistribution,
    members: int,
    table: Tensor,
    labels: Labels,
    watch: Watcher,
) -> Result:
    """The search itself, on the candidates' maps."""
    settings = ensemble.settings.model_copy(update={"devices": 1})  # it takes seconds
    job = Job(run, SEARCH, name, settings, LabelledExamples(len(labels.signs)), watch)
    torch.manual_seed(job.seed())
    space = find_space(settings.space)(ensemble.every_choice, members, table, labels)
    return job.search(space, Prior(prior, TEMPERATURE / labels.evidence))
