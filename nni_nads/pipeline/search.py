"""The first stage: plan the run, cache its views, and learn p(a) for each."""

from typing import Any

import torch

from ..data.source import Source
from ..detection.storage import serialised
from ..errors import NadsError
from ..files import read_json, write_bytes, write_json
from ..progress import Watcher
from ..search.distribution import ArchitectureDistribution
from ..search.mixed import candidate_values
from ..training.batches import Batches, NormalExamples
from ..training.loop import round_length, train
from .cache import cached_views, fill_cache
from .curves import Curves
from .forecast import forecast
from .plan import Plan, build_space, fingerprint, make_plan
from .run import SEARCH, Run
from .strategies import SEARCHES, OrderLogits, search_steps


def prepare(run: Run, source: Source, watch: Watcher) -> Plan:
    """Make the plan and the cache, or check that the data is still what they were made from."""
    if run.plan_file.exists():
        plan = Plan.read(run.plan_file)
        if fingerprint(source) != plan.fingerprint:
            raise NadsError(
                f"The data has changed since the run in {run.folder} was started. "
                "Restore it, or choose another `out`."
            )
    else:
        plan = make_plan(run, source, watch)
        forecast(run, plan)
        write_json(run.plan_file, plan.model_dump())
    fill_cache(run, plan, source, watch)
    return plan


def examples_of(run: Run, plan: Plan, view: str) -> NormalExamples:
    cache = cached_views(run, plan)[view]
    return NormalExamples(cache, plan.rows("training"), plan.input.views[view])


def learned_distribution(run: Run, view: str) -> ArchitectureDistribution:
    return ArchitectureDistribution.from_json(read_json(run.result(SEARCH, view))["distribution"])


def search_view(run: Run, plan: Plan, view: str, watch: Watcher) -> dict[str, Any]:
    settings = plan.views[view]
    torch.manual_seed(run.seed(SEARCH, view))
    space = build_space(settings, plan.input.views[view].shape)
    values = {label: candidate_values(choice) for label, choice in space.simplify().items()}
    if settings.strategy == "uniform" or not values:
        uniform = ArchitectureDistribution(values)
        return {"default": 0.0, "seconds": 0.0, "distribution": uniform.to_json()}

    examples = examples_of(run, plan, view)
    space.initialize(examples.sample())
    shared = list(space.state_dict())  # before a strategy adds its logits
    steps = search_steps(settings)
    length = round_length(steps)
    strategy, learned = SEARCHES[settings.strategy](settings, -(-steps // length))
    space = strategy.mutate_model(space)
    batches, held_out = (
        Batches(
            examples,
            plan.rows(part),
            settings.search_batch_size,
            length,
            run.seed(SEARCH, view, part),
        )
        for part in ("training", "validation")
    )
    with Curves(run, plan, SEARCH, view, steps, watch) as curves:
        module = train(
            space, settings, batches, steps, run.checkpoint(SEARCH, view), curves,
            strategy=strategy, held_out=held_out, callbacks=[OrderLogits()],
        )  # fmt: skip
        distribution = learned(module)
        curves.board.cells(distribution.probabilities, steps)
    weights = space.state_dict()
    write_bytes(run.weights(SEARCH, view), serialised({name: weights[name] for name in shared}))
    return {**curves.last, "distribution": distribution.to_json()}
