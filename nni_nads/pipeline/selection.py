"""Choosing an ensemble for defects: from the default one, by greedy swaps with draws from p(a)."""

import math
from collections.abc import Sequence
from itertools import cycle, islice, product
from typing import Protocol

import numpy as np
import torch
from torch import Generator

from ..detection.spec import MemberSpec
from ..extractors.tiling import side_of
from ..search.distribution import ArchitectureDistribution
from .candidates import DEFAULTS
from .objective import Labels, is_gain
from .plan import EnsemblePlan, Plan

_DRAWS = 24  # from p(a), for each change to the ensemble
_FINE = 448

Members = list[MemberSpec]


class Judged(Protocol):
    """How any set of members fares on the labelled items."""

    labels: Labels

    def scores(self, members: Sequence[MemberSpec]) -> np.ndarray: ...

    def cost(self, members: Sequence[MemberSpec]) -> float: ...


def merits(judged: Judged, members: Sequence[MemberSpec]) -> np.ndarray:
    """For each labelled item, in nats."""
    return judged.labels.log_likelihoods(judged.scores(members)) - judged.cost(members)


def default_members(ensemble: EnsemblePlan, scales: Sequence[int]) -> Members:
    """What serves best with no search: a memory bank of each extractor.

    Of a backbone's layers, the middle ones come first. Coarse scales only dilute the fine ones, so
    they come last. Photos repeat members, each with another sample, to make up the number.
    """
    names, count = ensemble.choices["extractor"], ensemble.settings.members
    defaults = {k: own for k, own in DEFAULTS.items() if own in ensemble.choices[k]}
    if scales == [0]:
        return [ensemble.member(extractor=name, **defaults) for name in names[:count]]
    names = sorted(names, key=lambda name: abs(names.index(name) - len(names) // 2))
    fine = [scale for scale in reversed(scales) if scale >= min(_FINE, max(scales))]
    coarse = [scale for scale in scales if scale not in fine]
    inputs = islice(cycle([*product(names, fine), *product(names, coarse)]), count)
    return [ensemble.member(scale=scale, extractor=name, **defaults) for name, scale in inputs]


def cheapest_default(plan: Plan, ensemble: EnsemblePlan, judged: Judged) -> Members:
    """The default members, or the same at a coarser scale, to which no single swap would lead."""
    members, tiling = default_members(ensemble, ensemble.scales), plan.input.tiling
    if tiling is None or ensemble.settings.smallest_defect:
        return members
    for scale in ensemble.scales[:-1]:
        cheaper = default_members(ensemble, [scale])
        if is_better_scale(
            merits(judged, cheaper) - merits(judged, members), scale >= side_of(tiling.typical)
        ):
            members = cheaper
    return members


def is_better_scale(gains: np.ndarray, shows_every_pixel: bool) -> bool:
    """A coarser scale that loses no pixel wins among equals. Any other must win by more than chance
    would give, even with known defects: a few cannot vouch for it.
    """
    return not is_gain(-gains) if shows_every_pixel else is_gain(gains)


def is_better(judged: Judged, new: Members, old: Members) -> bool:
    """The best of many draws must win by more than chance would give. Known defects cannot mislead
    as synthetic ones do, so with them half the margin will do.
    """
    return is_gain(merits(judged, new) - merits(judged, old), 1 if judged.labels.has_known else 2)


def improved(
    members: Members,
    ensemble: EnsemblePlan,
    distribution: ArchitectureDistribution,
    judged: Judged,
    generator: Generator,
) -> Members:
    """Again and again, the draw from p(a) that serves the set best takes the weakest one's place.

    No two members have the same input and density: synthetic anomalies can mislead, and members
    that are all alike would all be misled.
    """
    log_p = {ensemble.member(**own): distribution.log_prob(own) for own in ensemble.architectures()}
    finest = max(member.scale for member in members)

    def merit(own: Members) -> float:
        if ensemble.settings.smallest_defect and all(member.scale < finest for member in own):
            return -math.inf  # no other scale sees it
        return float(merits(judged, own).mean())

    def with_member(new: MemberSpec) -> Members:
        twins = {(m.scale, m.extractor, m.density): m for m in members}
        return [m for m in members if m != twins.get((new.scale, new.extractor, new.density))] + [
            new
        ]

    for _ in range(len(members)):
        if not (others := [new for new in log_p if new not in members]):
            break
        p = torch.stack([log_p[new] for new in others]).softmax(0).clamp_min(1e-30)
        draws = torch.multinomial(p, min(_DRAWS, len(p)), generator=generator).tolist()
        best = max((with_member(others[draw]) for draw in draws), key=merit)
        if len(best) > len(members):
            best = max((best[:k] + best[k + 1 :] for k in range(len(best))), key=merit)
        if len(best) == len(members) and is_better(judged, best, members):
            members = best
    return members
