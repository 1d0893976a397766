"""Updating a detector whose training data is not at hand, by remembering false alarms.

That can only lower a score, so its calibration holds as it is.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch

from ..common import hardware
from ..common.progress import Watcher
from ..detection.calibration import fence_limits
from ..detection.fitted import FittedDetector
from ..detection.scored import Scored
from ..inspection.corrections import NEIGHBOUR_QUANTILES, AcceptedItems
from ..inspection.member import Maps, Member
from ..inspection.reading import Batch, Features
from .marks import CONTRADICTS, Marks, tell_refused

_MOST, _FEWEST, _BUDGET = 256, 16, 8192  # patches of a photo, and of all photos of one update

Remember = Callable[[np.ndarray], None]  # makes the new detector know those marks, and no others


@torch.no_grad()
def corrected(
    old: FittedDetector, good: Marks, bad: Marks, watch: Watcher
) -> tuple[FittedDetector, Marks]:
    """Return the new detector, and the marks that it has taken in."""
    gallery = old.gallery and old.gallery.unscored()
    new = FittedDetector(old.spec.model_copy(), old.extraction, copy.deepcopy(old.scorer), gallery)
    scored = old.score(good.source, watch, embeddings=True)
    is_blank = np.any(
        [np.zeros(len(good), bool), *old.thresholds.frames.blank(scored.figures).values()], 0
    )
    learn = _patches if old.spec.tiling else _items
    remember, is_contrary = learn(old, new, good, scored, bad)

    # Any mark but a near alarm would hide outliers to no purpose.
    is_needed = old.p_values(scored.scores["default"]) <= 2 * old.spec.false_alarm_rate
    is_blank, is_contrary = is_blank & ~good.is_trusted, is_contrary & is_needed & ~good.is_trusted
    is_needed &= ~is_blank & ~is_contrary

    # As in a fit, a mark that lies far from the good items must be like other marks.
    limits = fence_limits(old.spec, scored.kinds)
    is_far = is_needed & ~good.is_trusted & (scored.raw["default"] > limits)
    for row in np.flatnonzero(is_far).tolist():
        remember(is_needed & (good.groups != good.groups[row]))
        is_far[row] = new.score(good.source.subset([row])).raw["default"][0] > limits[row]
    remember(is_needed & ~is_far)

    tell_refused(
        list(compress(good.source.names, is_contrary & ~is_blank)), "that would let defects pass"
    )
    tell_refused(
        list(compress(good.source.names, is_blank | is_far)),
        "it looks defective beside the good items",
    )
    is_kept = ~(is_blank | is_contrary | is_far)
    figures, earlier = (
        scored.of(np.flatnonzero(is_kept).tolist()).figures,
        old.spec.accepted_figures,
    )
    accepted = {name: earlier.get(name, []) + x.tolist() for name, x in figures.items()}
    new.spec = old.spec.model_copy(
        update={"accepted_figures": accepted, "recall": None, "anomalies": {}}
    )
    return new, good.where(is_kept)


def _patches(
    old: FittedDetector, new: FittedDetector, good: Marks, scored: Scored, bad: Marks
) -> tuple[Remember, np.ndarray]:
    """Return a function that stores marks' odd patches, and a mask of marks that show a defect."""
    members, first = old.scorer.members, old.scorer.members[0]

    def tiles_of(batch: Batch) -> Callable[[Member], list[Features]]:
        tiles = list(batch.features)
        return lambda member: [x for x in tiles if x.tile.scale == member.spec.scale]

    defects = [first.defect_patches(tiles_of(batch)(first)) for batch in old.batches(bad.source, 1)]
    defects += [] if first.rejected is None else list(first.rejected.float())
    count, odd, is_contrary = max(_FEWEST, min(_MOST, _BUDGET // len(good))), [], []
    for batch, kind in zip(
        old.batches(good.source, 1), torch.from_numpy(scored.kinds).split(1), strict=True
    ):
        tiles = tiles_of(batch)
        nlls, patches = zip(*(m.oddest_patches(tiles(m), count) for m in members), strict=True)
        maps: Sequence[Maps] = [Maps(nll[None, None]) for nll in nlls]
        maps = maps if old.scorer.kinds is None else old.scorer.kinds.levelled(maps, kind)
        counts = [
            int((m.standardised(x.nll) > m.spec.correction.odd).sum())
            for m, x in zip(members, maps, strict=True)
        ]
        odd.append([x[: max(1, n)].half() for x, n in zip(patches, counts, strict=True)])
        is_contrary.append(
            bool(defects)
            and bool((first.unexplained(torch.stack(defects), tiles(first)) < CONTRADICTS).any())
        )

    def remember(is_taken: np.ndarray) -> None:
        for k, (before, member) in enumerate(zip(members, new.scorer.members, strict=True)):
            patches = [before.accepted, *(photo[k] for photo in compress(odd, is_taken))]
            kept = [x for x in patches if x is not None]
            member.accepted = torch.cat(kept) if kept else None

    return remember, np.array(is_contrary)


def _items(
    old: FittedDetector, new: FittedDetector, good: Marks, scored: Scored, bad: Marks
) -> tuple[Remember, np.ndarray]:
    """Return a function that stores marked rows or images, and a mask of those near a defect."""
    spec, before = old.spec, old.scorer.accepted
    scaling, distances = (
        torch.tensor(spec.neighbour_scaling),
        torch.tensor(spec.neighbour_distances).double(),
    )
    scores = torch.tensor(spec.calibration["default"]).double().quantile(NEIGHBOUR_QUANTILES)
    embeddings = scored.embeddings * scaling

    def remember(is_taken: np.ndarray) -> None:
        points, blur = embeddings[is_taken], torch.zeros(int(is_taken.sum()))
        if before is not None:
            points, blur = (
                torch.cat([before.embeddings.cpu(), points]),
                torch.cat([before.blur.cpu(), blur]),
            )
        accepted = AcceptedItems(
            embeddings=points, scaling=scaling, blur=blur, distances=distances, scores=scores
        )
        new.scorer.accepted = accepted.blurred().to(hardware.device()) if len(points) else None

    if not bad:
        return remember, np.zeros(len(good), bool)
    defects = old.score(bad.source, embeddings=True).embeddings * scaling
    return remember, (torch.cdist(embeddings, defects).amin(1) <= 2 * distances[-1]).numpy()
