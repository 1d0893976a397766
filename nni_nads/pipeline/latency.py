"""Keeping the time for one photo within `latency`, by what each part takes on this machine.

The budget bounds the space: every detector that the search can draw from it is fast enough.
"""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from .. import hardware
from ..data.source import Source
from ..densities import Sample, find_density
from ..detection.fitted import FittedDetector
from ..detection.member import Member
from ..errors import NadsError
from ..extractors.extraction import Extraction, Features
from ..extractors.tiling import Tile
from ..settings import Settings
from .plan import PHOTO, Plan
from .prior import prior_of

log = logging.getLogger(__name__)

_VERDICT = 3  # milliseconds for it and for the heat, however small the detector
_SPENT = 0.85  # of the rest of the budget, which leaves room for a busier moment
_STEP, _FEWEST_PATCHES = 0.9, 6  # from one scale to the next; along the side of the coarsest
_FEWEST_MEMBERS = 2  # a finer scale finds more than a third member does
REPEATS, _TIMED_PHOTOS = 3, 15
_ENOUGH = 5000  # milliseconds of timing one thing


def milliseconds(works: Sequence[Callable[[], object]]) -> float:
    """The median of their times, after the first has warmed up."""
    times = []
    for work in [works[0], *works]:
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
        if sum(times) > _ENOUGH:
            break
    return statistics.median(times[1:] or times)


def tell_latency(detector: FittedDetector, source: Source, budget: float | None) -> None:
    """Of a finished detector, from decoding to the verdict."""
    count = min(len(source), _TIMED_PHOTOS if budget else REPEATS)
    photos = (k * len(source) // count for k in range(count))  # the first may all be large
    taken = milliseconds([partial(detector.score, source.subset([k])) for k in photos])
    told = f"One photo takes {taken:,.0f} ms on this machine."
    if budget and taken > budget:
        log.warning(f"{told} That is over the latency of {budget:g}: was it busy meanwhile?")
    else:
        log.info(told)


class Costs:
    """In milliseconds a photo. Each is measured when it is first asked for."""

    def __init__(self, plan: Plan, source: Source) -> None:
        assert plan.input.tiling is not None
        self.plan, self.tiling, self.source = plan, plan.input.tiling, source
        self._extraction = Extraction(plan.input)

    def reading(self, scale: int) -> float:
        return milliseconds([partial(self._tiles, scale)] * REPEATS)

    def features(self, scale: int, names: Sequence[str]) -> float:
        (_, pixels), *others = self._tiles(scale)
        work = partial(self._extraction, pixels, names)
        return (1 + len(others)) * milliseconds([work] * REPEATS)

    def member(self, scale: int) -> float:
        """The slowest candidate's."""
        tile, *others = self.tiling.tiles(self.tiling.typical, scale)
        first = self._widest[0]
        grid = torch.randn(1, first.channels, *tile.size, device=hardware.device())
        features = Features(tile, {first.spec.extractor: grid})
        times = (milliseconds([partial(own, features)] * REPEATS) for own in self._widest)
        return (1 + len(others)) * max(times)

    @cached_property
    def _widest(self) -> list[Member]:
        """Each density on the most channels. It takes as long on any patches, so on noise."""
        ensemble, extractors = self.plan.ensembles[PHOTO], self.plan.input.extractors
        name = max(ensemble.choices["extractor"], key=lambda own: extractors[own].shape[0])
        channels, count = extractors[name].shape[0], self.plan.budget.memory_bank
        noise = Sample.of(torch.randn(count, channels), torch.arange(count), count, False)
        return [
            Member(
                ensemble.member(extractor=name, context="neighbours", density=own),
                find_density(own).fit(noise),
                trend=torch.zeros(1, channels),
            ).to(hardware.device())
            for own in ensemble.choices["density"]
        ]

    def _tiles(self, scale: int) -> list[tuple[Tile, Tensor]]:
        """Of the photo of the middle size."""
        sizes, tiling = self.plan.sizes, self.tiling.model_copy(update={"finest": scale})
        item = sorted(sizes, key=lambda own: math.prod(sizes[own]))[len(sizes) // 2]
        photo = tiling.read(self.source.whole(item))
        cut = tiling.cut(photo.batch(), photo.size, scale)
        return [(tile, pixels.to(hardware.device())) for tile, pixels in cut]


@torch.no_grad()
def keep_within(plan: Plan, settings: Settings, costs: Costs) -> None:
    """Narrow the plan, unless its slowest detector is fast enough.

    It then has one scale, the finest that leaves time for the prior's first members. What time is
    over goes to deeper blocks, and then to more members.
    """
    assert settings.latency is not None
    ensemble, budget = plan.ensembles[PHOTO], _SPENT * (settings.latency - _VERDICT)
    names, count = ensemble.choices["extractor"], ensemble.settings.members
    slowest = costs.reading(plan.scales[-1]) + count * costs.member(plan.scales[-1])
    if slowest + sum(costs.features(s, names) for s in plan.scales) <= budget:
        return

    first = ensemble.members(prior_of(plan, ensemble)[0].mode, min(count, _FEWEST_MEMBERS))
    needed, least = [own.extractor for own in first], math.inf
    for scale in _ladder(plan.scales[-1], costs.tiling.stride, settings):
        reading, member = costs.reading(scale), costs.member(scale)
        features = partial(costs.features, scale)
        rest, spent = reading + len(first) * member, features(needed)
        if (least := min(least, rest + spent)) <= budget:
            break
    else:
        raise NadsError(
            f"A latency of {settings.latency:g} ms cannot be kept on this machine. The least is "
            f"about {math.ceil(least / _SPENT + _VERDICT):,} ms"
            + (", at this size or smallest_defect." if _is_scale_set(settings) else ".")
        )
    times = {name: spent if name in needed else features([*needed, name]) for name in names}
    kept = [name for name in names if rest + times[name] <= budget]
    members = int((budget - reading - max(times[name] for name in kept)) / member)
    ensemble.choices |= {"scale": [str(scale)], "extractor": kept}
    ensemble.settings = ensemble.settings.model_copy(update={"members": min(count, members)})
    plan.input.tiling = costs.tiling.model_copy(update={"finest": scale})
    plan.input.extractors = {
        name: own for name, own in plan.input.extractors.items() if name not in {*names} - {*kept}
    }
    log.info(
        f"For a latency of {settings.latency:g} ms: the scale {scale}, and "
        f"{ensemble.settings.members} members among {', '.join(kept)}."
    )


def _ladder(scale: int, stride: int, settings: Settings) -> Iterator[int]:
    """Ever coarser scales."""
    yield scale
    while not _is_scale_set(settings) and scale > (coarsest := _FEWEST_PATCHES * stride):
        yield (scale := max(coarsest, int(_STEP * scale)))


def _is_scale_set(settings: Settings) -> bool:
    return bool(settings.size or settings.smallest_defect)
