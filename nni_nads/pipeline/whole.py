"""The search for defects on small images and rows: how to describe an item, and by what density.

The flows over the pixels or rows are trained beside it, and catch what a description leaves out.
"""

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Generator, Tensor

from ..detection.patch_density import PatchDensity
from ..detection.spec import WHOLE, WholeMember, WholeSpec
from ..detection.whole import WholeEnsemble, described, log_surprise
from ..errors import NadsError
from ..evaluation.made_outliers import mixed_up
from ..files import read_json
from ..flow.features import spread_of
from ..progress import Watcher
from ..scores.peak import Peak
from ..views.descriptions import OF_IMAGES, OF_ROWS
from ..views.observer import Observer
from .bases import BASES, Sample, microaggregated, ordered_sample
from .cache import cached_views
from .contest import Contest, Trial
from .jury import Jury
from .plan import Plan
from .run import SEARCH, Run
from .survey import known_defects

log = logging.getLogger(__name__)

_SCALES = (14, 8)
_REMEMBERED, _REMEMBERED_NUMBERS = 16_384, 8_000_000  # items, and what they may hold together
_TRIED, _JUDGED = 4096, 512  # items; a member is fitted again, to more
_CLUSTERS = 5


class _Items:
    """A run's cached examples. Each part lies in random order."""

    def __init__(self, run: Run, plan: Plan) -> None:
        ((self.view, cache),) = cached_views(run, plan).items()
        most = min(_REMEMBERED, _REMEMBERED_NUMBERS // max(cache.shape))
        self.training, self.validation = (
            cache[plan.rows(part)[:most]] for part in ("training", "validation")
        )
        self.are_rows = len(cache.shape) == 1
        self.columns = torch.zeros(0)
        if self.are_rows:
            self.columns = torch.stack([self.training.median(0).values, spread_of(self.training)])

    @property
    def choices(self) -> dict[str, list[str]]:
        scales = {min(scale, max(self.training.shape[2:], default=1)) for scale in _SCALES}
        return {
            "scale": [str(scale) for scale in sorted(scales)],
            "description": list(OF_ROWS if self.are_rows else OF_IMAGES),
            "base": list(BASES),
        }

    @property
    def plain_members(self) -> list[WholeMember]:
        """A memory of each description, the finer ones first."""
        return [
            WholeMember.model_validate({"scale": scale, "description": own, "base": "memory"})
            for scale, own in product(reversed(self.choices["scale"]), self.choices["description"])
        ]

    def vectors(self, examples: Tensor, member: WholeMember) -> Tensor:
        return torch.cat([described(own, member, self.columns) for own in examples.split(1024)])


def search_whole(run: Run, plan: Plan, watch: Watcher) -> dict[str, Any]:
    assert plan.whole is not None
    items, settings = _Items(run, plan), plan.whole
    fixed, trial = items.plain_members[: settings.members], partial(_trial, run, plan, items)
    return Contest(WHOLE, settings, WholeMember, items.choices, fixed, trial).hold(run, watch)


def whole_ensemble(run: Run, plan: Plan) -> WholeEnsemble:
    items, result = _Items(run, plan), read_json(run.result(SEARCH, WHOLE))
    members = list(dict.fromkeys(WholeMember(**own) for own in result["members"]))
    spec = WholeSpec(
        view=items.view,
        members=members,
        distribution=result["distribution"],
        scores={"peak": Peak(kind="peak")},
    )
    densities = []
    for member in members:
        sample = _sample(items.vectors(items.training, member))
        sample = microaggregated(sample) if member.base == "memory" else sample
        densities.append(BASES[member.base](sample, _REMEMBERED))
    ensemble = WholeEnsemble(spec, densities, items.columns, torch.zeros(2, len(members)))
    std, mean = torch.std_mean(ensemble.surprises(items.validation), 0)
    ensemble.usual = torch.stack([mean, std.clamp_min(1e-2)])
    return ensemble


def _sample(vectors: Tensor) -> Sample:
    mean = vectors.mean(0, keepdim=True)
    return ordered_sample("alone", vectors - mean, torch.arange(len(vectors)), mean)


def _trial(run: Run, plan: Plan, items: _Items) -> Trial[WholeMember]:
    """Half the made outliers are mixtures of good items. For the other half, each cluster of the
    good items in turn is left out of training, and stands in for a kind that was never seen.
    """
    generator = Generator().manual_seed(run.seed("made"))
    training, good = items.training[:_TRIED], items.validation[:_JUDGED]
    mixed, known = mixed_up(good, training, generator), _known(run, plan, good)
    sights = items.plain_members
    vectors = {m.sight: items.vectors(torch.cat([training, good, mixed, known]), m) for m in sights}
    seen, unseen = _clusters(torch.cat(list(vectors.values()), 1), len(training), len(good))

    surprises: dict[WholeMember, np.ndarray] = {}
    for plain in sights:
        fitted, judged = vectors[plain.sight].tensor_split([len(training)])
        whole = _bases(fitted)
        without = {k: _bases(fitted[seen != k]) for k in unseen.unique().tolist()}
        for base, density in whole.items():
            usual = log_surprise(density, judged)
            novel = torch.zeros(len(good))
            for k, own in without.items():
                novel[unseen == k] = log_surprise(own[base], judged[: len(good)][unseen == k])
            joined = torch.cat([usual[: len(good)], novel, usual[len(good) :]])
            std, mean = torch.std_mean(usual[: len(good)])
            standard = (joined - mean) / std.clamp_min(1e-2)
            surprises[plain.model_copy(update={"base": base})] = standard.numpy()

    counts = {"good": len(good), "made": 2 * len(good), "known": len(known)}
    jury = Jury.of({kind: [kind] * count for kind, count in counts.items()})

    def scores(members: Sequence[WholeMember]) -> np.ndarray:
        return jury.deviations(np.mean([surprises[member] for member in members], axis=0))

    def price(members: Sequence[WholeMember]) -> float:
        return jury.doubt * sum(member.base != "memory" for member in members)

    return Trial(jury, scores, price)


def _bases(vectors: Tensor) -> dict[str, PatchDensity]:
    sample = _sample(vectors)
    return {name: fit(sample, _TRIED) for name, fit in BASES.items()}


def _clusters(vectors: Tensor, training: int, good: int) -> tuple[Tensor, Tensor]:
    """Of the training items, and of the good ones. One that holds most items is never left out."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # repeated items
        means = KMeans(_CLUSTERS, n_init=1, max_iter=20, random_state=0).fit(vectors[:training])
    seen = torch.from_numpy(means.labels_).long()
    unseen = torch.from_numpy(means.predict(vectors[training : training + good]))
    return torch.where(seen.bincount()[seen] > 0.8 * training, -1, seen), unseen


def _known(run: Run, plan: Plan, good: Tensor) -> Tensor:
    if (known := known_defects(run, plan.input.reading)) is None:
        return good[:0]
    if len(known) > _JUDGED:  # the first ones may all be of one kind
        log.info(f"Using a random {_JUDGED} of the {len(known):,} known defects.")
        order = np.random.default_rng(run.seed("known")).permutation(len(known))
        known = known.subset(np.sort(order[:_JUDGED]))
    values, errors = known.read(range(len(known)), plan.input.shape)
    for index, cause in errors.items():
        raise NadsError(f"Cannot read the known defect {known.names[index]}: {cause}")
    (examples,) = Observer(plan.input)(values).values()
    return examples
