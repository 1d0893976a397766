"""The fit of flows, in stages that each resume from their checkpoint and never run twice.

    items -> features (cache.py) -> search -> a stage for each member -> ensemble.py

Each extractor that is modelled has a search and an ensemble of its own.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch

from ..common import hardware
from ..common.files import read_json, write_bytes, write_json
from ..common.progress import Watcher
from ..common.tensors import read_tensors, serialised
from ..flow import Flow
from ..flow.spaces import FlowSpec
from ..run.folder import SEARCH, Result, Run
from ..scores import planned_scores
from ..scores.typicality import Typicality
from ..search.distribution import ArchitectureDistribution
from ..search.drawing import Members
from ..search.mixed import candidate_values
from ..search.supernet import Mutation, Supernet
from ..training.batches import Batches
from ..training.callbacks import KeepBest, held_out_loss
from ..training.loop import resumable, round_length
from ..training.memory import accelerate, examples_a_step
from .cache import RowCache
from .curves import Curves
from .ensemble import FlowEnsemble, FlowEnsembleSpec
from .plan import build_space, space_sizes
from .strategies import SEARCHES, OrderLogits, search_steps


def fit_flows(cache: RowCache, watch: Watcher) -> dict[str, FlowEnsemble]:
    """Run whatever stages are not done, and return each extractor's ensemble with its scores."""
    for stage in (SEARCH, *cache.run.members):
        run_flow_stage(cache, stage, watch)
    return {name: _ensemble(cache, name) for name in cache.plan.flows}


def run_flow_stage(cache: RowCache, stage: str, watch: Watcher) -> dict[str, float]:
    """Run the search, or train one member, of every ensemble. Return the stage's main figures."""
    work = _search if stage == SEARCH else _train_member
    jobs = {name: Job(cache, stage, name, watch) for name in cache.plan.flows}
    return cache.run.complete(stage, {name: partial(work, job) for name, job in jobs.items()})


def learned_distribution(run: Run, name: str) -> ArchitectureDistribution:
    """Read the distribution over architectures that a run's search has learned."""
    return ArchitectureDistribution.from_json(read_json(run.result(SEARCH, name))["distribution"])


def drawn_members(run: Run, name: str, space: Any, stages: Sequence[str]) -> Members:
    """Draw the architectures of these member stages, which begin with the first."""
    return Members(
        Supernet(space, Mutation().mutate_model),
        learned_distribution(run, name),
        seeds=[run.seed(stage, name, "architecture") for stage in stages],
    )


class Job:
    """The data, settings, seeds and files of one stage's training on the extractor `name`."""

    def __init__(self, cache: RowCache, stage: str, name: str, watch: Watcher) -> None:
        self.run, self.stage, self.name, self.watch = cache.run, stage, name, watch
        self.settings, self.examples = cache.plan.flows[name], cache.examples(name)
        self.checkpoint = self.run.checkpoint(stage, name)

    def seed(self, *purpose: object) -> int:
        return self.run.seed(self.stage, self.name, *purpose)

    def batches(self, rows: range, size: int, steps: int, purpose: str) -> Batches:
        return Batches(self.examples, rows, size, round_length(steps), self.seed(purpose))

    def curves(self, steps: int) -> Curves:
        folder, task = self.run.tensorboard / self.stage / self.name, f"{self.stage} {self.name}"
        return Curves(folder, task, self.examples, self.settings.search_unit, steps, self.watch)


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


def _train_member(job: Job) -> Result:
    """Draw an architecture from p(a), and keep its weights of the best held-out likelihood."""
    run, settings, examples, steps = job.run, job.settings, job.examples, job.settings.member_steps
    space, shared = build_space(settings, examples.shape), run.weights(SEARCH, job.name)
    if warm_start := settings.warm_start and shared.exists():
        space.load_state_dict(read_tensors(shared))
    # Members train side by side, so each repeats the draws of those before it.
    stages = run.members[: 1 + run.members.index(job.stage)]
    members = drawn_members(run, job.name, space, stages)

    def prepare(flow: Flow) -> None:
        if not warm_start:
            flow.initialize(examples.sample())
        accelerate(flow, settings, settings.batch_size)

    # A flow over features starts near its best, so it stops early.
    best = KeepBest(examples, examples.validation, stop_early=not examples.bits)
    batches, curves = (
        job.batches(examples.training, settings.batch_size, steps, "batches"),
        job.curves(steps),
    )
    with resumable(settings, steps, job.checkpoint, curves, [best], batches) as evaluator:
        flow = members.train(len(stages) - 1, evaluator, warm_start, prepare).model

    write_bytes(run.weights(job.stage, job.name), serialised(flow.state_dict()))
    spec = FlowSpec(
        space=settings.space, sizes=space_sizes(settings), architecture=members.architectures[-1]
    )
    kept = curves.bits_per_dim(-held_out_loss(flow, examples, best.rows))  # not the last round's
    return curves.last | {
        "default": kept,
        "held_out_bits_per_dim": kept,
        "member": spec.model_dump(),
    }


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
