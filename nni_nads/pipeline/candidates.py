"""Every candidate density's maps of the labelled items, from which any ensemble can be judged."""

import math
import warnings
from functools import partial
from itertools import groupby, product

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..detection.member import Member
from ..detection.spec import MemberSpec
from ..files import write_bytes
from ..progress import Progress, Watcher
from ..tensors import read_tensors, serialised
from .cache import Entry, FeatureCache
from .fitting import Maps, draw, maps_of, weighted
from .objective import Labels
from .plan import EnsemblePlan

_ITEMS, _PATCHES, _CAPACITY = 4096, 32_000, 2048  # a member that is kept is fitted again, to more
_POSITIONS, _FAR = 1400, 1e4  # of a map in the table, which is in float16
_CLUSTERS, _UNSEEN = 5, "unseen"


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

    def table(self) -> Tensor:
        """The pooled maps, as `DefectSpace` takes them."""
        sizes = [len(own) for own in self.ensemble.every_choice.values()]
        rows = [self._pooled(member) for member in weighted(self.cache, self.ensemble.candidates())]
        positions = max(own.shape[1] for own in rows)
        for k, own in enumerate(rows):
            rows[k] = F.pad(own, (0, positions - own.shape[1]), value=-_FAR)
        return torch.stack(rows).unflatten(0, sizes)

    def _pooled(self, m: MemberSpec) -> Tensor:
        maps = self.labels.pooled(self.maps[m.scale, m.extractor, m.context, m.density], m)
        items = [row for own in maps for row in _reduced(own).flatten(1)]
        return pad_sequence(items, True, -_FAR).clamp(-_FAR, _FAR).half()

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
        members: list[Member] = []
        capacity = _CAPACITY if specs[0].scale else _ITEMS
        for _, (first, *others) in groupby(specs, lambda spec: spec.context):
            drawn = draw(self.cache, first, [items], seed, _PATCHES, capacity)
            members += map(drawn.member, [first, *others])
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


def _reduced(maps: Tensor) -> Tensor:
    """A large photo's, to the hottest of each block."""
    block = math.ceil(math.sqrt(maps[0].numel() / _POSITIONS))
    return F.max_pool2d(maps, block, ceil_mode=True) if block > 1 else maps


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
