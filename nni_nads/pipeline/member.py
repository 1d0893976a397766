"""The second stage: draw one architecture from p(a), and train it by maximum likelihood."""

from typing import Any

import torch

from ..detection.storage import read_tensors, serialised
from ..files import write_bytes
from ..progress import Watcher
from ..training.batches import Batches
from ..training.callbacks import KeepBest
from ..training.loop import round_length, train
from .curves import Curves
from .plan import Plan, build_space
from .run import SEARCH, Run
from .search import examples_of, learned_distribution


def train_member_view(
    run: Run, plan: Plan, stage: str, view: str, watch: Watcher
) -> dict[str, Any]:
    settings, examples = plan.views[view], examples_of(run, plan, view)
    generator = torch.Generator().manual_seed(run.seed(stage, view, "architecture"))
    architecture = learned_distribution(run, view).sample(generator)

    torch.manual_seed(run.seed(stage, view))
    space = build_space(settings, plan.input.views[view].shape)
    if settings.warm_start and run.weights(SEARCH, view).exists():
        space.load_state_dict(read_tensors(run.weights(SEARCH, view)))
        flow = space.freeze(architecture)
    else:
        flow = space.freeze(architecture)
        flow.initialize(examples.sample())

    steps = settings.member_steps
    batches = Batches(
        examples,
        plan.rows("training"),
        settings.batch_size,
        round_length(steps),
        run.seed(stage, view, "batches"),
    )
    best = KeepBest(examples, plan.rows("validation"), stop_early=examples.view.overfits)
    with Curves(run, plan, stage, view, steps, watch) as curves:
        train(flow, settings, batches, steps, run.checkpoint(stage, view), curves, callbacks=[best])
    write_bytes(run.weights(stage, view), serialised(flow.state_dict()))
    return {**curves.last, "architecture": architecture}
