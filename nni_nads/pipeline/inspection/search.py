"""The first stage: learn p(a) over where and how to look, and choose the members from it."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import cycle, islice, product
from typing import Any

import numpy as np

from ...detection.spec import PHOTO, MemberSpec
from ...progress import Watcher
from ...views.optics import side_of
from ..contest import Bargain, Contest, Trial
from ..jury import Jury
from ..plan import InspectionPlan, Plan
from ..run import Run
from .features import FeatureCache
from .judging import (
    PLAIN,
    Maps,
    choices_of,
    cost,
    departures,
    ready_maps,
    set_scores,
    try_densities,
)

_FINE = 448


def search_where(run: Run, plan: Plan, watch: Watcher) -> dict[str, Any]:
    cache = FeatureCache(run, plan)
    own, trial = (
        cache.own,
        partial(trial_of, run, cache, cache.own.scales, watch) if plan.validation else None,
    )
    count, coarser = own.search.members, [] if run.settings.smallest_defect else own.scales[:-1]
    fixed = fixed_members(own, count, own.scales)
    side = side_of(own.optics.typical)
    cheaper = [Bargain(fixed_members(own, count, [s]), sees_all=s >= side) for s in coarser]
    contest = Contest(PHOTO, own.search, MemberSpec, choices_of(own), fixed, trial, cheaper)
    return contest.hold(run, watch)


def fixed_members(plan: InspectionPlan, count: int, scales: list[int]) -> list[MemberSpec]:
    """What serves best with no search: a memory of each layer, the middle ones first.

    Coarse scales only dilute the fine ones, so they come last.
    """
    names = list(plan.layers)
    layers = sorted(names, key=lambda name: abs(names.index(name) - len(names) // 2))
    fine = [scale for scale in reversed(scales) if scale >= min(_FINE, max(scales))]
    coarse = [scale for scale in scales if scale not in fine]
    sights = [*product(layers, fine), *product(layers, coarse)]
    return [
        MemberSpec.model_validate({"scale": scale, "layer": layer, **PLAIN})
        for layer, scale in islice(cycle(sights), count)
    ]


def trial_of(
    run: Run, cache: FeatureCache, scales: Sequence[int], watch: Watcher
) -> Trial[MemberSpec]:
    jury = Jury.of(cache.judged())
    tried = try_densities(run, cache, jury, scales, watch)

    @lru_cache(maxsize=16)
    def ready(member: MemberSpec) -> Maps:
        maps = tried[member.scale, member.layer, member.context, member.base]
        return ready_maps(jury, maps, member.pooling)

    def scores(members: Sequence[MemberSpec]) -> np.ndarray:
        return set_scores(jury, [ready(m) for m in members], [m.scale for m in members])

    def price(members: Sequence[MemberSpec]) -> float:
        unusual = sum(departures(member) for member in members)
        return cost(cache.own, members) + jury.doubt * unusual

    def admits(member: MemberSpec) -> bool:
        # Only a memory can leave out the photos that a held-out one overlaps. Any other density
        # has seen that photo in part, which flatters both its merit and the threshold.
        return member.base == "memory" or not cache.own.overlapped

    return Trial(jury, scores, price, admits)
