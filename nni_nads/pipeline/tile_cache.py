"""The cache of photos: their tiles, and while the run lasts the features of those.

The features are nearly all of a fit's cost, and ten times as large as the tiles.
"""

import hashlib
import io
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from ..data.batches import read_whole
from ..data.decoding import decode_file
from ..data.pixels import as_pil
from ..data.repeats import digest
from ..data.source import Source
from ..detection.spec import DetectorSpec
from ..errors import NadsError
from ..extractors.extraction import Wanted
from ..extractors.tiling import Photo, Tile
from ..files import read_json, write_bytes, write_json
from ..progress import Progress, Watcher
from ..tensors import serialised
from .cache import UNRELATED, Entry, FeatureCache
from .plan import Plan
from .run import Run
from .survey import known_defects
from .synthetic import synthetic_photos, varied_photos

log = logging.getLogger(__name__)

MAX_KEPT_BYTES = 500_000_000  # in a finished run
_ANOMALIES_A_VARIED = 6


class TileCache(FeatureCache):
    """A photo goes by a name, such as `good-7`. Its tiles are filed by their pixels, so a synthetic
    anomaly costs only the tiles that it touches.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan)
        assert plan.input.tiling is not None
        self.tiling = plan.input.tiling

    @classmethod
    def of_finished(cls, folder: Path) -> "TileCache | None":
        """None unless `folder` is a run that still has its photos."""
        if not (folder / "cache/photos").is_dir():
            return None
        return cls(run := Run.open(folder), Plan.read(run.plan_file))

    @property
    def is_filled(self) -> bool:
        (first,) = self.entries(self.plan.training[:1])
        return super().is_filled and self._has(first, self.plan.scales)

    def fill(self, source: Source, watch: Watcher) -> None:
        plan, scales = self.plan, self.plan.scales
        cached = {scale: {*plan.fitted(scale), *plan.validation} for scale in scales}
        good = self.entries(plan.fitted(scales[0]) + plan.validation)
        count = plan.budget.synthetic if plan.validation else 0
        origins = [plan.validation[k * len(plan.validation) // count] for k in range(count)]
        varied = plan.validation[: count // _ANOMALIES_A_VARIED]
        known = known_defects(self.run, source.reading)
        listing = {
            "good": self.entries(plan.validation),
            "varied": [Entry(f"varied-{k}", (item,)) for k, item in enumerate(varied)],
            "synthetic": [Entry(f"synthetic-{k}", (item,)) for k, item in enumerate(origins)],
            "known": numbered("known", range(len(known or ()))),
        }
        photos = chain(
            self._read(source.subset([entry.items[0] for entry in good])),
            varied_photos(self.run, plan, source, varied),
            synthetic_photos(self.run, plan, source, origins),
            self._read(known) if known else (),
        )
        entries = good + listing["varied"] + listing["synthetic"] + listing["known"]
        for done, (entry, photo) in enumerate(zip(entries, photos, strict=True), 1):
            own = [s for s in scales if entry.items[0] in cached[s] or done > len(good)]
            self._add(entry, photo, own)
            self.extract(entry, self.everything_at(own))
            watch(Progress("features", done, len(entries)))
        self.write_listing(listing)

    def entries(self, items: Sequence[int]) -> list[Entry]:
        held = set(self.plan.calibration)
        return [Entry(f"{'held' if item in held else 'good'}-{item}", (item,)) for item in items]

    def tiles(self, entry: Entry, scale: int) -> list[tuple[Tile, str]]:
        index = read_json(self._index(entry, scale))
        return list(zip(self.tiling.tiles(tuple(index["size"]), scale), index["keys"], strict=True))

    def grid(self, key: str, extractor: str) -> Tensor:
        if (stored := self._stored(key, extractor)) is None:
            stored = self._extract(key, list(self.plan.input.extractors))[extractor]
        # Densities read patch by patch, which takes half as long in this order.
        return stored.to(self.device, torch.float32, memory_format=torch.channels_last)

    def related(self, entry: Entry) -> list[int]:
        return self.plan.related(entry.items[0])

    def pose(self, entry: Entry, scale: int) -> Tensor | None:
        if self.tiling.alignment is None:
            return None
        return torch.tensor(read_json(self._index(entry, scale))["pose"])

    def pixels(self, entry: Entry, scales: Iterable[int]) -> Iterator[tuple[Tile, Tensor]]:
        return ((tile, self._pixels(key)) for s in scales for tile, key in self.tiles(entry, s))

    def has_pixels(self, entry: Entry, scales: Iterable[int]) -> bool:
        """A run may hold the features alone."""
        return all(self._picture(key).exists() for s in scales for _, key in self.tiles(entry, s))

    def require(self, items: Sequence[int], wanted: Wanted, watch: Watcher) -> None:
        entries = self.entries(items)
        if missing := [entry for entry in entries if not self._has(entry, wanted)]:
            if self.source is None:
                raise self._damaged()
            self.add(missing, self.source.subset([e.items[0] for e in missing]), wanted, watch)

    def add(self, entries: Sequence[Entry], source: Source, wanted: Wanted, watch: Watcher) -> None:
        """The photos of `source`, one for each entry."""
        for done, (entry, photo) in enumerate(zip(entries, self._read(source), strict=True), 1):
            self._add(entry, photo, wanted)
            self.extract(entry, wanted)
            watch(Progress("more features", done, len(entries)))

    def everything_at(self, scales: Iterable[int]) -> Wanted:
        """What a search wants."""
        return dict.fromkeys(scales, tuple(self.plan.input.extractors))

    def extract(self, entry: Entry, wanted: Wanted) -> None:
        """Now, where it can be watched, and no deeper into the backbone than is `wanted`."""
        free = [name for name, own in self.plan.input.extractors.items() if not own.uses_backbone]
        for scale, names in wanted.items():
            for _, key in self.tiles(entry, scale):
                if any(self._stored(key, name) is None for name in names):
                    self._extract(key, [*names, *free])

    def calibration_photos(self, spec: DetectorSpec) -> list[Entry] | None:
        """Those that a detector of this run is calibrated on, or None if it lacks them."""
        if spec.calibrated is None:  # and none, if its own photos are cross-fitted
            return self.entries(self.plan.calibration)
        if not (path := self._calibration_list(spec)).exists():
            return None
        held = {entry.name: entry for entry in self.entries(self.plan.calibration)}
        return [held.get(name, Entry(name, (UNRELATED,))) for name in read_json(path)]

    def keep_calibration(
        self, spec: DetectorSpec, earlier: list[Entry], source: Source, watch: Watcher
    ) -> None:
        """Note that `spec` is calibrated on the `earlier` photos and on those of `source`."""
        scales, entries, room = list(spec.wanted), [], MAX_KEPT_BYTES - self._kept_bytes()
        for photo in self._read(source):
            entries.append(Entry(f"calibration-{digest(photo.pixels).hex()[:16]}", (UNRELATED,)))
            self._add(entries[-1], photo, scales)
            tiles = (self._picture(key) for s in scales for _, key in self.tiles(entries[-1], s))
            if (room := room - sum(path.stat().st_size for path in tiles)) < 0:
                return self.shrink(scales)  # which removes them again
            watch(Progress("keep photos", len(entries), len(source)))
        write_json(self._calibration_list(spec), [entry.name for entry in earlier + entries])

    def shrink(self, scales: Iterable[int]) -> None:
        """To what `update --defects` needs and cannot make again."""
        if not self.plan.validation:
            return shutil.rmtree(self.folder, ignore_errors=True)
        shutil.rmtree(self.folder / "cross-fitted", ignore_errors=True)
        endings = tuple(f"-at-{scale}" for scale in scales)
        listed = {name for own in self.folder.glob("calibrations/[!.]*") for name in read_json(own)}
        needed = set()
        for path in [*self.folder.glob("photos/[!.]*"), *self.folder.glob("maps/[!.]*")]:
            name = path.stem.rpartition("-at-")[0]
            is_stale = name.startswith("calibration-") and name not in listed
            if is_stale or not path.stem.endswith(endings):
                path.unlink()
            elif path.suffix == ".json":
                needed.update(read_json(path)["keys"])
        for path in list(self.folder.glob("tiles/*")):
            is_derived = path.suffix != ".png" and self._picture(path.stem).exists()
            if is_derived or path.stem not in needed:
                path.unlink()
        if self._kept_bytes() > MAX_KEPT_BYTES:
            shutil.rmtree(self.folder)
            log.info(
                f"The run's photos take over {MAX_KEPT_BYTES // 10**6} MB, and are not kept. To "
                "use known defects, fit again with --defects."
            )

    def _read(self, source: Source) -> Iterator[Photo]:
        for name, photo in zip(source.names, read_whole(source, self.tiling.read), strict=True):
            if isinstance(photo, NadsError):
                raise NadsError(f"Cannot read {name} any more: {photo}")
            yield photo

    def _has(self, entry: Entry, scales: Iterable[int]) -> bool:
        return all(self._index(entry, scale).exists() for scale in scales)

    def _add(self, entry: Entry, photo: Photo, scales: Iterable[int]) -> None:
        for scale in (own for own in scales if not self._has(entry, [own])):
            keys = []
            for _, pixels in self.tiling.cut(photo.batch(), photo.size, scale):
                keys.append(digest(pixels.numpy()).hex()[:32])
                if not (path := self._picture(keys[-1])).exists():
                    picture = as_pil(pixels[0].permute(1, 2, 0).numpy())
                    picture.save(content := io.BytesIO(), "png", compress_level=1)
                    write_bytes(path, content.getvalue())
            pose = None if photo.pose is None else photo.pose.tolist()
            write_json(self._index(entry, scale), {"size": photo.size, "keys": keys, "pose": pose})

    def _pixels(self, key: str) -> Tensor:
        try:
            pixels = decode_file(self._picture(key))
        except (OSError, NadsError) as error:
            raise self._damaged() from error
        return Photo(pixels, pixels.shape[:2]).batch()

    def _extract(self, key: str, names: Sequence[str]) -> dict[str, Tensor]:
        extractors = self.plan.input.extractors
        grids = self.extraction(self._pixels(key).to(self.device), names)
        stored = {k: own.to(getattr(torch, extractors[k].dtype)) for k, own in grids.items()}
        write_bytes(self._features(key), serialised(stored))
        return stored

    def _stored(self, key: str, extractor: str) -> Tensor | None:
        if not (path := self._features(key)).exists():
            return None
        try:
            with safetensors.safe_open(path, "pt") as file:
                return file.get_tensor(extractor) if extractor in set(file.keys()) else None
        except (OSError, safetensors.SafetensorError) as error:
            raise self._damaged() from error

    def _kept_bytes(self) -> int:
        files = [*self.folder.glob("tiles/*.png"), *self.folder.glob("maps/*")]
        return sum(path.stat().st_size for path in files)

    def _damaged(self) -> NadsError:
        return NadsError(f"{self.folder} is damaged. Delete it, and repeat the run.")

    def _index(self, entry: Entry, scale: int) -> Path:
        return self.folder / "photos" / f"{entry.name}-at-{scale}.json"

    def _picture(self, key: str) -> Path:
        return self.folder / "tiles" / f"{key}.png"

    def _features(self, key: str) -> Path:
        return self._picture(key).with_suffix(".safetensors")

    def _calibration_list(self, spec: DetectorSpec) -> Path:
        key = hashlib.sha256(repr((spec.calibrated, spec.calibration_keys)).encode()).hexdigest()
        return self.folder / "calibrations" / f"{key[:16]}.json"


def numbered(kind: str, numbers: range) -> list[Entry]:
    """For photos that are none of the run's normal items."""
    return [Entry(f"{kind}-{number}", (UNRELATED,)) for number in numbers]
