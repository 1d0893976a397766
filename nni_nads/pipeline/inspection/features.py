"""The backbone's features of a run's photos, which are nearly all of its cost, kept on disk."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor

from ... import hardware
from ...data.batches import read_whole
from ...data.repeats import digest
from ...data.source import Source
from ...detection.storage import serialised
from ...errors import NadsError
from ...evaluation.made_defects import FLAWS, OF_THE_WHOLE, with_flaw
from ...files import read_json, write_bytes, write_json
from ...progress import Progress, Watcher
from ...views.optics import Photo, Tile, side_of
from ...views.patches import Look, PatchObserver
from ..plan import InspectionPlan, Plan
from ..run import Run
from ..survey import known_defects

_SMALLEST, _LARGEST = 0.8, 13  # the made flaws' widths, in positions of the finest scale
_WHOLE_EVERY = 10  # of the made outliers, one in so many changes the whole photo


class FeatureCache:
    """A photo goes by a name, such as `good-7`. Its tiles are filed by their pixels, so a made
    outlier costs only the tiles that its flaw touches.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        assert plan.inspection is not None
        self.folder, self.plan, self.own = run.cache, plan, plan.inspection

    def training(self, scale: int) -> list[int]:
        return self.own.affordable(self.plan.training, scale)

    def references(self, scales: Iterable[int]) -> list[int]:
        """The training and validation photos that are cached at all these scales."""
        cached = set.intersection(*(set(self.training(scale)) for scale in scales))
        return [item for item in self.plan.training if item in cached] + self.plan.validation

    def judged(self) -> dict[str, list[str]]:
        """The photos that the search is judged on, by their kind."""
        return read_json(self.folder / "judged.json")

    def accepted(self) -> list[str]:
        """The good photos that updates have added."""
        return self.judged().get("accepted", [])

    def overlapped(self, name: str) -> list[int]:
        """The other groups that show a piece of this photo, or of the one that it was made of."""
        kind, number = name.split("-")
        if kind not in ("good", "made"):
            return []
        item = int(number) if kind == "good" else self.made_of(int(number))
        return self.own.overlapped.get(item, [])

    def made_of(self, number: int) -> int:
        """The validation photos take turns."""
        return self.plan.validation[number * len(self.plan.validation) // self.own.budget.made]

    def tiles(self, name: str, scale: int) -> list[tuple[Tile, str]]:
        """Each with the key of its features."""
        index = read_json(self._index(name, scale))
        tiles = self.own.optics.tiles(tuple(index["size"]), scale)
        return list(zip(tiles, index["keys"], strict=True))

    def features(self, key: str, layer: str) -> Tensor:
        try:
            with safetensors.safe_open(self._file(key), "pt") as file:
                stored = file.get_tensor(layer)
        except (OSError, safetensors.SafetensorError) as error:
            raise NadsError(f"{self.folder} is damaged. Delete it, and repeat the run.") from error
        # Densities read patch by patch, which takes half as long in this order.
        return stored.to(hardware.device(), torch.float32, memory_format=torch.channels_last)

    def looks(self, name: str, wanted: Mapping[int, Sequence[str]]) -> Iterator[Look]:
        for scale, layers in wanted.items():
            for tile, key in self.tiles(name, scale):
                yield Look(tile, {layer: self.features(key, layer) for layer in layers})

    def has(self, name: str, scale: int) -> bool:
        return self._index(name, scale).exists()

    def add(self, name: str, photo: Photo, scales: Sequence[int], observer: PatchObserver) -> None:
        for scale in scales:
            if self.has(name, scale):
                continue
            keys = []
            for _, pixels in self.own.optics.cut(photo.batch(), photo.size, scale):
                keys.append(digest(pixels.numpy()).hex()[:32])
                if not self._file(keys[-1]).exists():
                    features = observer.features(pixels, list(self.own.layers))
                    halves = {layer: values.half() for layer, values in features.items()}
                    write_bytes(self._file(keys[-1]), serialised(halves))
            write_json(self._index(name, scale), {"size": photo.size, "keys": keys})

    def add_all(
        self,
        names: Sequence[str],
        source: Source,
        scales: Sequence[int],
        observer: PatchObserver,
        watch: Watcher,
    ) -> None:
        left = [k for k, name in enumerate(names) if not all(self.has(name, s) for s in scales)]
        photos = zip(left, _read(source.subset(left), self.own), strict=True)
        for done, (k, photo) in enumerate(photos, 1):
            self.add(names[k], photo, scales, observer)
            watch(Progress("more features", done, len(left)))

    def _index(self, name: str, scale: int) -> Path:
        return self.folder / "photos" / f"{name}-at-{scale}.json"

    def _file(self, key: str) -> Path:
        return self.folder / "tiles" / f"{key}.safetensors"


def good(item: int) -> str:
    return f"good-{item}"


def held(item: int) -> str:
    """A calibration photo. It is cached only once the members are settled."""
    return f"held-{item}"


def fill_features(run: Run, plan: Plan, source: Source, watch: Watcher) -> None:
    """Of all photos but the calibration ones. What is there already is not computed again."""
    cache, own = FeatureCache(run, plan), plan.inspection
    assert own is not None
    if (run.cache / "judged.json").exists():
        return
    observer = PatchObserver(plan.input.load_backbone(), own.optics, own.layers)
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
        for item, photo in zip(scales_of, _read(source.subset(list(scales_of)), own), strict=True):
            yield good(item), photo, scales_of[item]
        for name, photo in zip(judged["made"], _made(run, cache, source), strict=False):
            yield name, photo, own.scales
        for name, photo in zip(judged["known"], _read(known, own) if known else (), strict=True):
            yield name, photo, own.scales

    total = len(scales_of) + len(judged["made"]) + len(judged["known"])
    for done, (name, photo, scales) in enumerate(photos(), 1):
        cache.add(name, photo, scales, observer)
        watch(Progress("features", done, total))
    write_json(run.cache / "judged.json", judged)


def _read(source: Source, plan: InspectionPlan) -> Iterator[Photo]:
    for name, photo in zip(source.names, read_whole(source, plan.optics.read), strict=True):
        if isinstance(photo, NadsError):
            raise NadsError(f"Cannot read {name} any more: {photo}")
        yield photo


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
