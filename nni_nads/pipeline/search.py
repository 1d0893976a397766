"""The first stage: learn p(a) for each view."""

from typing import Any

import torch

from ..detection.storage import serialised
from ..files import read_json, write_bytes
from ..progress import Watcher
from ..search.distribution import ArchitectureDistribution
from ..search.mixed import candidate_values
from ..training.batches import Batches, NormalExamples
from ..training.loop import round_length, train
from .cache import cached_views
from .curves import Curves
from .job import Job
from .plan import Plan, build_space
from .run import SEARCH, Run
from .strategies import SEARCHES, OrderLogits, search_steps


def examples_of(run: Run, plan: Plan, view: str) -> NormalExamples:
    cache = cached_views(run, plan)[view]
    return NormalExamples(cache, plan.rows("training"), plan.input.views[view])


def learned_distribution(run: Run, view: str) -> ArchitectureDistribution:
    return ArchitectureDistribution.from_json(read_json(run.result(SEARCH, view))["distribution"])


def job_of(run: Run, plan: Plan, stage: str, view: str, watch: Watcher) -> Job:
    examples = examples_of(run, plan, view)
    return Job(run, stage, view, plan.views[view], examples, plan.rows("validation"), watch)


def search_view(run: Run, plan: Plan, view: str, watch: Watcher) -> dict[str, Any]:
    job = job_of(run, plan, SEARCH, view, watch)
    torch.manual_seed(job.seed())
    space = build_space(job.settings, job.examples.view.shape)
    if not is_searched(job, space):
        return search(job, space)
    space.initialize(job.examples.sample())
    shared = list(space.state_dict())  # before a strategy adds its logits
    result = search(job, space)
    weights = space.state_dict()
    write_bytes(run.weights(SEARCH, view), serialised({name: weights[name] for name in shared}))
    return result


def is_searched(job: Job, space: Any) -> bool:
    return job.settings.strategy in SEARCHES and bool(space.simplify())


def unsearched(distribution: ArchitectureDistribution) -> dict[str, Any]:
    """The result of a search that did not run."""
    return {"seconds": 0.0, "distribution": distribution.to_json()}


def search(job: Job, space: Any) -> dict[str, Any]:
    """Learn p(a) over `space`, which becomes the supernet. Gives it, with the last figures."""
    if not is_searched(job, space):
        values = {label: candidate_values(choice) for label, choice in space.simplify().items()}
        return unsearched(ArchitectureDistribution(values))

    settings, steps = job.settings, search_steps(job.settings)
    length = round_length(steps)
    strategy, learned = SEARCHES[settings.strategy](settings, -(-steps // length))
    space = strategy.mutate_model(space)
    batches, held_out = (
        Batches(job.examples, rows, settings.search_batch_size, length, job.seed(part))
        for part, rows in (("training", job.examples.training), ("validation", job.validation))
    )
    curves = Curves(job, steps)
    module = train(
        space, settings, batches, steps, job.checkpoint, curves,
        strategy=strategy, held_out=held_out, callbacks=[OrderLogits()],
    )  # fmt: skip
    distribution = learned(module)
    curves.board.cells(distribution.probabilities, steps)
    return {**curves.last, "distribution": distribution.to_json()}
