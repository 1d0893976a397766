"""What a search is judged by: synthetic anomalies, known defects, and harmless changes."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.source import Source
from ..errors import NadsError
from ..evaluation.synthetic_defects import DEFECTS, OF_THE_WHOLE, on_another_day, with_defect
from ..evaluation.synthetic_outliers import mixed_up
from ..extractors.tiling import Photo, side_of
from .plan import Plan
from .run import Run
from .survey import known_defects

log = logging.getLogger(__name__)

_SMALLEST, _LARGEST = 0.8, 13  # the defects' widths, in patches of the finest scale
_WHOLE_EVERY = 20  # one anomaly in so many changes the whole photo
_SEED = "made"  # part of every run's seeds, so another word would change the published figures


def synthetic_photos(
    run: Run, plan: Plan, source: Source, origins: Sequence[int]
) -> Iterator[Photo]:
    """One of each of the `origins`: the families of defects in turn, from small to large."""
    tiling, rng = plan.input.tiling, np.random.default_rng(run.seed(_SEED))
    assert tiling is not None
    ranks = rng.permutation(len(origins))  # so that no photo gets only small defects
    photo, other, last = None, tiling.read(source.whole(plan.training[0])), None
    for item, rank in zip(origins, ranks, strict=True):
        if photo is None or item != last:
            other, photo, last = photo or other, tiling.read(source.whole(item)), item
        if rank % _WHOLE_EVERY == 0 and len(tiling.tiles(photo.size, tiling.finest)) == 1:
            change = OF_THE_WHOLE[rank // _WHOLE_EVERY % len(OF_THE_WHOLE)]
            yield photo._replace(pixels=change(photo.pixels, rng))
            continue
        patch = side_of(photo.pixels.shape[:2]) / tiling.patches(photo.size, tiling.finest) ** 0.5
        width = max(2.0, patch * _SMALLEST * (_LARGEST / _SMALLEST) ** (rank / len(origins)))
        defect = DEFECTS[rank % len(DEFECTS)]
        yield photo._replace(pixels=with_defect(photo.pixels, other.pixels, defect, width, rng))


def varied_photos(run: Run, plan: Plan, source: Source, origins: Sequence[int]) -> Iterator[Photo]:
    """Each of the `origins` in other light, focus and position. They still count as good."""
    tiling, rng = plan.input.tiling, np.random.default_rng(run.seed("varied"))
    assert tiling is not None
    for photo in (tiling.read(source.whole(item)) for item in origins):
        yield photo._replace(pixels=on_another_day(photo.pixels, rng))


def synthetic_items(run: Run, plan: Plan, source: Source, origins: Sequence[int]) -> Tensor:
    """Each of the `origins`, mixed with a training item."""
    items, donors = (
        source.read(own, plan.input.shape).values
        for own in (origins, plan.training[: len(origins)])
    )
    return mixed_up(items, donors, torch.Generator().manual_seed(run.seed(_SEED)))


def known_items(run: Run, plan: Plan) -> Tensor | None:
    if (known := known_defects(run, plan.input.reading)) is None:
        return None
    if len(known) > (most := plan.budget.synthetic):  # the first ones may all be of one kind
        log.info(f"Using a random {most} of the {len(known):,} known defects.")
        order = np.random.default_rng(run.seed("known")).permutation(len(known))
        known = known.subset(np.sort(order[:most]))
    values, errors = known.read(range(len(known)), plan.input.shape)
    for index, cause in errors.items():
        raise NadsError(f"Cannot read the known defect {known.names[index]}: {cause}")
    return values
