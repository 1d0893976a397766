"""The first stage: learn p(a) over where and how to look, and choose the members from it."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import cycle, islice, product
from typing import Any

import numpy as np

from ...detection.spec import PHOTO, MemberSpec
from ...progress import Watcher
from ..contest import Contest, Trial
from ..jury import Jury
from ..plan import InspectionPlan, Plan
from ..run import Run
from .features import FeatureCache
from .judging import (
    PLAIN,
    Maps,
    choices_of,
    cost,
    deep_layers,
    departures,
    ready_maps,
    set_scores,
    try_densities,
)


def search_where(run: Run, plan: Plan, watch: Watcher) -> dict[str, Any]:
    cache = FeatureCache(run, plan)
    own, trial = cache.own, partial(_trial, run, cache, watch) if plan.validation else None
    fixed = fixed_members(own, own.search.members)
    return Contest(PHOTO, own.search, MemberSpec, choices_of(own), fixed, trial).hold(run, watch)


def fixed_members(plan: InspectionPlan, count: int) -> list[MemberSpec]:
    """What serves best with no search: remembered patches of the deeper layers, at every scale."""
    sights = product(deep_layers(plan), reversed(plan.scales))
    return [
        MemberSpec.model_validate({"scale": scale, "layer": layer, **PLAIN})
        for layer, scale in islice(cycle(sights), count)
    ]


def _trial(run: Run, cache: FeatureCache, watch: Watcher) -> Trial[MemberSpec]:
    jury = Jury.of(cache.judged())
    tried = try_densities(run, cache, jury, watch)

    @lru_cache(maxsize=12)
    def ready(member: MemberSpec) -> Maps:
        maps = tried[member.scale, member.layer, member.context, member.base]
        return ready_maps(jury, maps, member.pooling)

    def scores(members: Sequence[MemberSpec]) -> np.ndarray:
        return set_scores(jury, [ready(m) for m in members], [m.scale for m in members])

    def price(members: Sequence[MemberSpec]) -> float:
        unusual = sum(departures(cache.own, member) for member in members)
        return cost(cache.own, members) + jury.doubt * unusual

    return Trial(jury, scores, price)
