"""Trains an ensemble's members: first together, as the likeliest architecture, and then apart."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..common.files import read_json, write_bytes
from ..common.tensors import read_tensors, serialised
from ..flow import Flow
from ..flow.spaces import FlowSpec
from ..run.folder import SEARCH, SHARED, Result, Run
from ..search.distribution import ArchitectureDistribution
from ..search.drawing import Members
from ..search.freezing import frozen_within
from ..search.host import Lightning
from ..search.supernet import Mutation, Supernet
from ..settings import Settings
from ..training.callbacks import KeepBest, mean_loss
from ..training.loop import resumable
from ..training.memory import accelerate
from .job import Job
from .plan import build_space, space_sizes

_IDLE_SCALE = 0.3  # of the convolutions that sat out the shared steps, so that they upset little
_RATE_APART = 1 / 3  # of the learning rate, after the shared steps
_JUDGED = 32  # training examples, by which a member's draws are compared


def learned_distribution(run: Run, name: str) -> ArchitectureDistribution:
    """Read the distribution over architectures that a run's search has learned."""
    return ArchitectureDistribution.from_json(read_json(run.result(SEARCH, name))["distribution"])


def drawn_members(job: Job, stages: Sequence[str]) -> Members:
    """Draw the architectures of these member stages, which begin with the first."""
    run, space = job.run, build_space(job.settings, job.examples.shape)
    if start := _start_weights(job):
        space.load_state_dict(read_tensors(start))
    judged = job.examples.held_out(job.examples.training[:_JUDGED])
    return Members(
        Supernet(space, Mutation().mutate_model),
        learned_distribution(run, job.name),
        seeds=[run.seed(stage, job.name, "architecture") for stage in stages],
        # Weights that one architecture has trained can blow another up, so draws are tried first.
        loss=partial(mean_loss, x=judged) if _shared_steps(job) else None,
    )


def train_member(job: Job) -> Result:
    """Draw an architecture from p(a), and keep its weights of the best held-out likelihood."""
    run, settings, examples = job.run, job.settings, job.examples
    # Members train side by side, so each repeats the draws of those before it.
    stages = run.members[: 1 + run.members.index(job.stage)]
    members, warm_start = drawn_members(job, stages), _start_weights(job) is not None
    if shared_steps := _shared_steps(job):
        rate = settings.learning_rate * _RATE_APART
        settings = settings.model_copy(update={"learning_rate": rate})

    def prepare(flow: Flow) -> None:
        if not warm_start:
            flow.initialize(examples.sample())
        accelerate(flow, settings, settings.batch_size)

    train = partial(members.train, len(stages) - 1, warm_start=warm_start, prepare=prepare)
    flow, figures = _train(job, settings, settings.member_steps - shared_steps, train)
    write_bytes(run.weights(job.stage, job.name), serialised(flow.state_dict()))
    spec = FlowSpec(
        space=settings.space, sizes=space_sizes(settings), architecture=members.architectures[-1]
    )
    return figures | {"member": spec.model_dump()}


def train_together(job: Job) -> None:
    """Take the steps that the members share, unless that is done. It follows the search."""
    if steps := _shared_steps(job):
        shared = Job(job.cache, SHARED, job.name, job.watch)
        job.run.complete(SHARED, {job.name: partial(_train_likeliest, shared, steps)})


def _shared_steps(job: Job) -> int:
    run, settings = job.run, job.settings
    # Uniform draws have no likeliest architecture, unless the space has only one.
    is_searched = run.weights(SEARCH, job.name).exists()
    if not settings.warm_start or (not is_searched and learned_distribution(run, job.name).values):
        return 0
    return int(settings.shared_training * settings.member_steps)


def _start_weights(job: Job) -> Path | None:
    """Return the file of the weights that the members start from, unless they start afresh."""
    path = job.run.weights(SHARED if _shared_steps(job) else SEARCH, job.name)
    return path if job.settings.warm_start and path.exists() else None


def _train_likeliest(job: Job, steps: int) -> Result:
    """Train the likeliest architecture inside its space, and store all of the space's weights."""
    torch.manual_seed(job.seed())
    space = build_space(job.settings, job.examples.shape)
    if (searched := job.run.weights(SEARCH, job.name)).exists():
        space.load_state_dict(read_tensors(searched))
    else:
        space.initialize(job.examples.sample())
    Supernet(space, Mutation().mutate_model)
    flow: Any = frozen_within(space, learned_distribution(job.run, job.name).mode)
    accelerate(flow, job.settings, job.settings.batch_size)

    def train(evaluator: Lightning) -> Any:
        evaluator.evaluate(flow)
        return evaluator.module

    _, figures = _train(job, job.settings, steps, train)
    trained = set(flow.parameters())
    for layer in space.modules():
        if isinstance(layer, nn.Conv2d) and layer.weight not in trained:
            layer.weight.data *= _IDLE_SCALE
    write_bytes(job.run.weights(job.stage, job.name), serialised(space.state_dict()))
    return figures


def _train(
    job: Job, settings: Settings, steps: int, train: Callable[[Lightning], Any]
) -> tuple[Flow, Result]:
    """Call `train` with a resumable evaluator. Return its flow, at its best, and the figures."""
    examples, curves = job.examples, job.curves(steps)
    # A flow over features starts near its best, so it stops early.
    best = KeepBest(examples, examples.validation, stop_early=not examples.bits)
    batches = job.batches(examples.training, settings.batch_size, steps, "batches")
    with resumable(settings, steps, job.checkpoint, curves, [best], batches) as evaluator:
        flow = train(evaluator).model
    # The figures are of the kept weights, and not of the last round's.
    kept = curves.bits_per_dim(-mean_loss(flow, examples.held_out(best.rows)))
    return flow, curves.last | {"default": kept, "held_out_bits_per_dim": kept}
