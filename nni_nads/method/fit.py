"""The fit of flows, in stages that each resume from their checkpoint and never run twice.

    items -> features (cache.py) -> search -> a stage for each member (members.py) -> ensemble.py

Each extractor that is modelled has a search and an ensemble of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch

from ..common import hardware
from ..common.files import read_json, write_bytes, write_json
from ..common.progress import Watcher
from ..common.tensors import read_tensors, serialised
from ..flow.spaces import FlowSpec
from ..run.folder import SEARCH, Result
from ..scores import planned_scores
from ..scores.typicality import Typicality
from ..search.distribution import ArchitectureDistribution
from ..search.mixed import candidate_values
from ..training.loop import resumable
from ..training.memory import accelerate, examples_a_step
from .cache import RowCache
from .ensemble import FlowEnsemble, FlowEnsembleSpec
from .job import Job
from .members import learned_distribution, train_member, train_together
from .plan import build_space
from .strategies import SEARCHES, OrderLogits, search_steps


def fit_flows(cache: RowCache, watch: Watcher) -> dict[str, FlowEnsemble]:
    """Run whatever stages are not done, and return each extractor's ensemble with its scores."""
    for stage in (SEARCH, *cache.run.members):
        run_flow_stage(cache, stage, watch)
    return {name: _ensemble(cache, name) for name in cache.plan.flows}


def run_flow_stage(cache: RowCache, stage: str, watch: Watcher) -> dict[str, float]:
    """Run the search, or train one member, of every ensemble. Return the stage's main figures."""
    jobs = {name: Job(cache, stage, name, watch) for name in cache.plan.flows}

    def complete(stage: str, work: Callable[[Job], Result]) -> dict[str, float]:
        return cache.run.complete(stage, {name: partial(work, job) for name, job in jobs.items()})

    # The shared steps end the search's stage, which may have been cut short after the search.
    figures = complete(SEARCH, _search)
    for job in jobs.values():
        train_together(job)
    return figures if stage == SEARCH else complete(stage, train_member)


def _search(job: Job) -> Result:
    """Learn p(a), and store the weights that the architectures shared."""
    settings, examples, steps = job.settings, job.examples, search_steps(job.settings)
    torch.manual_seed(job.seed())
    space = build_space(settings, examples.shape)
    if settings.strategy not in SEARCHES or not space.simplify():
        values = {label: candidate_values(choice) for label, choice in space.simplify().items()}
        return {"seconds": 0.0, "distribution": ArchitectureDistribution(values).to_json()}

    space.initialize(examples.sample())
    shared = list(space.state_dict())  # before a strategy adds its logits
    strategy, learned = SEARCHES[settings.strategy](settings)
    supernet, size, curves = (
        strategy.mutate_model(space),
        settings.search_batch_size,
        job.curves(steps),
    )
    accelerate(supernet, settings, examples_a_step(settings, size))
    batches = job.batches(examples.training, size, steps, "training")
    held_out = job.batches(examples.validation, size, steps, "validation")
    with resumable(
        settings, steps, job.checkpoint, curves, [OrderLogits()], batches, held_out
    ) as evaluator:
        # Not through NasExperiment, which would swallow the metrics of the trial around it.
        evaluator = strategy.mutate_evaluator(evaluator)
        evaluator.evaluate(supernet)

    distribution, weights = learned(evaluator.module), space.state_dict()
    curves.board.likeliest(distribution.probabilities, steps)
    write_json(job.run.architecture(job.name), distribution.mode)
    write_bytes(job.run.weights(SEARCH, job.name), serialised({k: weights[k] for k in shared}))
    return {**curves.last, "distribution": distribution.to_json()}


@torch.no_grad()
def _ensemble(cache: RowCache, name: str) -> FlowEnsemble:
    """Join the trained members, and fit the scores to the validation items."""
    run, settings, extractor = cache.run, cache.plan.flows[name], cache.plan.input.extractors[name]
    members = [FlowSpec(**read_json(run.result(stage, name))["member"]) for stage in run.members]
    flows = [
        member.restore(extractor.shape, read_tensors(run.weights(stage, name)))
        for stage, member in zip(run.members, members, strict=True)
    ]
    distribution, log_weights = learned_distribution(run, name), torch.zeros(len(members)).double()
    if settings.weighting == "probability":  # equation 5
        log_weights = torch.stack([distribution.log_prob(m.architecture) for m in members])
    scores = planned_scores(run.settings, extractor.form)
    if extractor.bit_depth and cache.plan.reads_latents:
        typicality = cast(Typicality, scores["typicality"])
        scores["typicality"] = typicality.on_pixels(len(cache.plan.validation))
    spec = FlowEnsembleSpec(
        members=members,
        weights=log_weights.softmax(0).tolist(),
        distribution=distribution.to_json(),
        scores=scores,
    )
    ensemble = FlowEnsemble(spec, flows, extractor).to(hardware.device())
    ensemble.is_bfloat16 = hardware.uses_bfloat16(cache.plan.input.precision)
    ensemble.fit_scores(spec.scores, list(map(ensemble, cache.grids(cache.plan.validation, name))))
    return ensemble
