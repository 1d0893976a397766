"""The second stage: draw one architecture from p(a), and train it by maximum likelihood."""

from typing import Any

import torch

from ..detection.storage import read_tensors, serialised
from ..files import write_bytes
from ..flow import Flow
from ..progress import Watcher
from ..training.batches import Batches
from ..training.callbacks import KeepBest, held_out_loss
from ..training.loop import round_length, train
from .curves import Curves
from .job import Job
from .plan import Plan, build_space
from .run import SEARCH, Run
from .search import job_of, learned_distribution


def train_member_view(
    run: Run, plan: Plan, stage: str, view: str, watch: Watcher
) -> dict[str, Any]:
    job = job_of(run, plan, stage, view, watch)
    generator = torch.Generator().manual_seed(job.seed("architecture"))
    architecture = learned_distribution(run, view).sample(generator)

    torch.manual_seed(job.seed())
    space = build_space(job.settings, job.examples.view.shape)
    if job.settings.warm_start and run.weights(SEARCH, view).exists():
        space.load_state_dict(read_tensors(run.weights(SEARCH, view)))
        flow = space.freeze(architecture)
    else:
        flow = space.freeze(architecture)
        flow.initialize(job.examples.sample())
    figures = train_flow(job, flow)
    write_bytes(run.weights(stage, view), serialised(flow.state_dict()))
    return {**figures, "architecture": architecture}


def train_flow(job: Job, flow: Flow) -> dict[str, float]:
    """Leaves `flow` at the weights of its best held-out likelihood, and gives its figures."""
    settings, examples, steps = job.settings, job.examples, job.settings.member_steps
    batches = Batches(
        examples, examples.training, settings.batch_size, round_length(steps), job.seed("batches")
    )
    best = KeepBest(examples, job.validation, stop_early=examples.view.overfits)
    curves = Curves(job, steps)
    train(flow, settings, batches, steps, job.checkpoint, curves, callbacks=[best])
    kept = curves.bits_per_dim(-held_out_loss(flow, examples, best.rows))  # not the last round's
    return curves.last | {"default": kept, "held_out_bits_per_dim": kept}
