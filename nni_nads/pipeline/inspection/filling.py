"""Filling a run's cache: with its good photos, the outliers made from them, and known defects."""

from collections.abc import Iterator

import numpy as np

from ...data.source import Source
from ...evaluation.made_defects import FLAWS, OF_THE_WHOLE, with_flaw
from ...files import write_json
from ...progress import Progress, Watcher
from ...views.optics import Photo, side_of
from ..plan import Plan
from ..run import Run
from ..survey import known_defects
from .features import FeatureCache, good

_SMALLEST, _LARGEST = 0.8, 13  # the made flaws' widths, in positions of the finest scale
_WHOLE_EVERY = 10  # of the made outliers, one in so many changes the whole photo


def fill_features(run: Run, plan: Plan, source: Source, watch: Watcher) -> None:
    """Of all photos but the calibration ones. What is there already is not computed again."""
    cache, own = FeatureCache(run, plan), plan.inspection
    assert own is not None
    is_whole = all(cache.has(good(plan.training[0]), scale) for scale in own.scales)
    if is_whole and (run.cache / "judged.json").exists():
        return
    training = {scale: set(cache.training(scale)) for scale in own.scales}
    scales_of = {i: [s for s in own.scales if i in training[s]] for i in plan.training}
    scales_of = {i: s for i, s in scales_of.items() if s} | dict.fromkeys(
        plan.validation, own.scales
    )

    is_searched = bool(plan.validation)
    known = known_defects(run, source.reading) if is_searched else None
    judged = {
        "good": [good(item) for item in plan.validation],
        "made": [f"made-{k}" for k in range(own.budget.made * is_searched)],
        "known": [f"known-{k}" for k in range(len(known or ()))],
    }

    def photos() -> Iterator[tuple[str, Photo, list[int]]]:
        for item, photo in zip(scales_of, cache.read(source.subset(list(scales_of))), strict=True):
            yield good(item), photo, scales_of[item]
        for name, photo in zip(judged["made"], _made(run, cache, source), strict=False):
            yield name, photo, own.scales
        for name, photo in zip(judged["known"], cache.read(known) if known else (), strict=True):
            yield name, photo, own.scales

    total = len(scales_of) + len(judged["made"]) + len(judged["known"])
    for done, (name, photo, scales) in enumerate(photos(), 1):
        cache.add(name, photo, scales)
        cache.extract(name, scales)
        watch(Progress("features", done, total))
    write_json(run.cache / "judged.json", judged)


def _made(run: Run, cache: FeatureCache, source: Source) -> Iterator[Photo]:
    """The families of flaws in turn, from small to large."""
    plan, optics, count = cache.plan, cache.own.optics, cache.own.budget.made
    rng = np.random.default_rng(run.seed("made"))
    ranks = rng.permutation(count)  # so that no photo gets only small flaws

    photo, other, last = None, optics.read(source.whole(plan.training[0])), None
    for item, rank in zip(map(cache.made_of, range(count)), ranks, strict=True):
        if photo is None or item != last:
            other, photo, last = photo or other, optics.read(source.whole(item)), item
        if rank % _WHOLE_EVERY == 0 and len(optics.tiles(photo.size, optics.finest)) == 1:
            change = OF_THE_WHOLE[rank // _WHOLE_EVERY % len(OF_THE_WHOLE)]
            yield photo._replace(pixels=change(photo.pixels, rng))
            continue
        position = side_of(photo.pixels.shape[:2]) / side_of(optics.grid(photo.size, optics.finest))
        width = max(2.0, position * _SMALLEST * (_LARGEST / _SMALLEST) ** (rank / count))
        flawed = with_flaw(photo.pixels, other.pixels, FLAWS[rank % len(FLAWS)], width, rng)
        yield photo._replace(pixels=flawed)
