"""Every candidate density's maps of the labelled items, from which any ensemble can be judged."""

import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import product

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from .. import presets
from ..backbones.network import Layer
from ..detection.spec import MemberSpec
from ..extractors.extraction import InputSpec
from ..files import write_bytes
from ..progress import Progress, Watcher
from ..tensors import read_tensors, serialised
from .cache import Entry, FeatureCache
from .fitting import Maps, fit_candidates, maps_of
from .objective import Labels
from .plan import EnsemblePlan

_ITEMS, _PATCHES, _CAPACITY = 4096, 16_000, 4096  # a member that is kept is fitted again, to more
_COST = 0.03  # nats a photo, for running every scale to the deepest layer
_CLUSTERS, _UNSEEN = 5, "unseen"
DEFAULTS = {"context": "alone", "density": "memory-bank", "pooling": "peak"}


class Candidates:
    """Whole items have few synthetic anomalies that resemble real ones. So each cluster of them in
    turn is also left out of training, and stands in for a kind that was never seen.
    """

    def __init__(self, cache: FeatureCache, ensemble: EnsemblePlan, watch: Watcher) -> None:
        self.cache, self.ensemble, listing = cache, ensemble, cache.listing()
        self.clusters = None
        if cache.plan.input.tiling is None:
            (good,) = listing["good"]
            listing["synthetic"].append(good._replace(name=_UNSEEN))
            self.clusters = _clusters(cache, ensemble, good)
        self.labels = Labels.of(listing)
        self.maps: dict[tuple[int, str, str, str], Maps] = {}
        inputs = list(product(ensemble.scales, ensemble.choices["extractor"]))
        for done, (scale, extractor) in enumerate(inputs, 1):
            self._try(scale, extractor)
            watch(Progress("densities", done, len(inputs)))
        self._pooled = lru_cache(maxsize=16)(self._pool)

    def scores(self, members: Sequence[MemberSpec]) -> np.ndarray:
        return self.labels.scores([self._pooled(member) for member in members], members)

    def cost(self, members: Sequence[MemberSpec]) -> float:
        """In nats an item: for the backbone, which is nearly all the work, and for departures."""
        plan, choices = self.cache.plan, self.ensemble.choices
        most = backbone_work(plan.input, product(plan.scales, choices["extractor"]))
        work = backbone_work(plan.input, ((member.scale, member.extractor) for member in members))
        departures = sum(
            1 / 3 if name == "mixture" else 1  # which is not far from a memory bank
            for member in members
            for choice, default in DEFAULTS.items()
            if default in choices[choice] and (name := getattr(member, choice)) != default
        )
        return _COST * work / (most or 1) + self.labels.penalty * departures

    def _pool(self, m: MemberSpec) -> Maps:
        return self.labels.pooled(self.maps[m.scale, m.extractor, m.context, m.density], m)

    def _try(self, scale: int, extractor: str) -> None:
        """Maps that the cache holds are kept."""
        cache, choices = self.cache, self.ensemble.choices
        specs = [
            self.ensemble.member(scale=scale, extractor=extractor, context=context, density=density)
            for context, density in product(choices["context"], choices["density"])
        ]
        path = cache.folder / "maps" / f"{extractor}-at-{scale}.safetensors"
        stacks = read_tensors(path) if path.exists() else {}
        if missing := [e for e in self.labels.entries if e.name not in {*stacks, _UNSEEN}]:
            items = cache.plan.fitted(scale)[:_ITEMS]
            stacks |= zip(
                (e.name for e in missing), self._stacks(specs, items, missing), strict=True
            )
            if self.clusters:
                stacks[_UNSEEN] = self._unseen(specs, items, *self.clusters)
            write_bytes(path, serialised(stacks))
        for k, spec in enumerate(specs):
            maps = [stacks[entry.name][k] for entry in self.labels.entries]
            self.maps[scale, extractor, spec.context, spec.density] = maps

    def _stacks(
        self, specs: list[MemberSpec], items: list[int], entries: list[Entry]
    ) -> list[Tensor]:
        """For each entry, its maps under all `specs` as fitted to `items`."""
        seed = self.cache.run.seed("patches", specs[0].scale, specs[0].extractor)
        members = fit_candidates(self.cache, specs, items, seed, _PATCHES, _CAPACITY)
        return [
            torch.stack(own) for own in zip(*maps_of(self.cache, entries, members), strict=True)
        ]

    def _unseen(
        self, specs: list[MemberSpec], items: list[int], of_items: np.ndarray, of_good: np.ndarray
    ) -> Tensor:
        good, stack = self.labels.entries[0], torch.zeros(len(specs), len(of_good), 1, 1)
        for cluster in np.unique(of_good):
            others = np.array(items)[of_items != cluster].tolist()
            stack[:, of_good == cluster] = self._stacks(specs, others, [good])[0][
                :, of_good == cluster
            ]
        return stack


def backbone_work(spec: InputSpec, inputs: Iterable[tuple[int, str]]) -> float:
    """For a photo, in whole passes at 224, given scales and extractors. A scale is one pass."""
    depths: dict[int, float] = {}
    for scale, name in inputs:
        if spec.extractors[name].uses_backbone:
            depth = (spec.extractors[name].layer or Layer(1, 0)).depth
            depths[scale] = max(depths.get(scale, 0), depth)
    return sum(depth * (scale / presets.BACKBONE_SIDE) ** 2 for scale, depth in depths.items())


def _clusters(
    cache: FeatureCache, ensemble: EnsemblePlan, good: Entry
) -> tuple[np.ndarray, np.ndarray]:
    """Of the training items, and of the good ones. One that holds most items is never left out."""

    def vectors(entry: Entry) -> Tensor:
        grids = map(partial(cache.grid, entry), ensemble.choices["extractor"])
        return torch.cat([grid.flatten(1).float().cpu() for grid in grids], dim=1)

    training = torch.cat([vectors(entry) for entry in cache.entries(cache.plan.fitted(0)[:_ITEMS])])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # repeated items
        means = KMeans(_CLUSTERS, n_init=1, max_iter=20, random_state=0).fit(training)
    is_most = np.bincount(means.labels_)[means.labels_] > 0.8 * len(training)
    return np.where(is_most, -1, means.labels_), means.predict(vectors(good))
