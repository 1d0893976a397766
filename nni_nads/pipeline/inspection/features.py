"""A run's photos on disk: their tiles, and while it runs the backbone's features of those.

The features are nearly all of a fit's cost, and ten times as large as the tiles.
"""

import hashlib
import io
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from ... import hardware
from ...data.batches import read_whole
from ...data.decoding import decode_file
from ...data.pixels import as_pil
from ...data.repeats import digest
from ...data.source import Source
from ...detection.spec import DetectorSpec
from ...detection.storage import serialised
from ...errors import NadsError
from ...files import read_json, write_bytes, write_json
from ...progress import Progress, Watcher
from ...views.optics import Photo, Tile
from ...views.patches import Look, PatchObserver
from ..plan import Plan
from ..run import Run

log = logging.getLogger(__name__)
MAX_KEPT_BYTES = 500_000_000  # in a finished run


class FeatureCache:
    """A photo goes by a name, such as `good-7`. Its tiles are filed by their pixels, so a made
    outlier costs only the tiles that its flaw touches.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        assert plan.inspection is not None
        self.folder, self.plan, self.own = run.cache, plan, plan.inspection

    @classmethod
    def of_finished(cls, folder: Path) -> "FeatureCache | None":
        """None unless `folder` is a run that still has its photos."""
        if not (folder / "cache/judged.json").exists():
            return None
        return cls(run := Run.open(folder), Plan.read(run.plan_file))

    @cached_property
    def observer(self) -> PatchObserver:
        return PatchObserver(self.plan.input.load_backbone(), self.own.optics, self.own.layers)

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
        if kind not in ("good", "held", "made"):
            return []
        item = self.made_of(int(number)) if kind == "made" else int(number)
        return self.own.overlapped.get(item, [])

    def made_of(self, number: int) -> int:
        """The validation photos take turns."""
        return self.plan.validation[number * len(self.plan.validation) // self.own.budget.made]

    def tiles(self, name: str, scale: int) -> list[tuple[Tile, str]]:
        """Each with the key of its features."""
        index = read_json(self._index(name, scale))
        tiles = self.own.optics.tiles(tuple(index["size"]), scale)
        return list(zip(tiles, index["keys"], strict=True))

    def pixels(self, key: str) -> Tensor:
        """Of a tile, as a batch of one."""
        try:
            pixels = decode_file(self._picture(key))
        except (OSError, NadsError) as error:
            raise self._damaged() from error
        return Photo(pixels, pixels.shape[:2]).batch()

    def has_pixels(self, name: str, scales: Iterable[int]) -> bool:
        """Runs of earlier releases kept the features alone."""
        return all(self._picture(key).exists() for s in scales for _, key in self.tiles(name, s))

    def features(self, key: str, layer: str) -> Tensor:
        try:
            with safetensors.safe_open(self._extracted(key), "pt") as file:
                stored = file.get_tensor(layer)
        except (OSError, safetensors.SafetensorError) as error:
            raise self._damaged() from error
        # Densities read patch by patch, which takes half as long in this order.
        return stored.to(hardware.device(), torch.float32, memory_format=torch.channels_last)

    def looks(self, name: str, wanted: Mapping[int, Sequence[str]]) -> Iterator[Look]:
        for scale, layers in wanted.items():
            for tile, key in self.tiles(name, scale):
                yield Look(tile, {layer: self.features(key, layer) for layer in layers})

    def has(self, name: str, scale: int) -> bool:
        return self._index(name, scale).exists()

    def add(self, name: str, photo: Photo, scales: Sequence[int]) -> None:
        for scale in scales:
            if self.has(name, scale):
                continue
            keys = []
            for _, pixels in self.own.optics.cut(photo.batch(), photo.size, scale):
                keys.append(digest(pixels.numpy()).hex()[:32])
                if not (path := self._picture(keys[-1])).exists():
                    picture = as_pil(pixels[0].permute(1, 2, 0).numpy())
                    picture.save(content := io.BytesIO(), "png", compress_level=1)
                    write_bytes(path, content.getvalue())
            write_json(self._index(name, scale), {"size": photo.size, "keys": keys})

    def add_all(
        self, names: Sequence[str], source: Source, scales: Sequence[int], watch: Watcher
    ) -> None:
        left = [k for k, name in enumerate(names) if not all(self.has(name, s) for s in scales)]
        photos = zip(left, self.read(source.subset(left)), strict=True)
        for done, (k, photo) in enumerate(photos, 1):
            self.add(names[k], photo, scales)
            watch(Progress("keep photos", done, len(left)))

    def read(self, source: Source) -> Iterator[Photo]:
        for name, photo in zip(source.names, read_whole(source, self.own.optics.read), strict=True):
            if isinstance(photo, NadsError):
                raise NadsError(f"Cannot read {name} any more: {photo}")
            yield photo

    def extract(self, name: str, scales: Iterable[int]) -> None:
        """Now, where it can be watched, what `features` would do when it is first asked."""
        for scale in scales:
            for _, key in self.tiles(name, scale):
                self._extracted(key)

    def extract_all(self, names: Sequence[str], scales: Sequence[int], watch: Watcher) -> None:
        for done, name in enumerate(names, 1):
            self.extract(name, scales)
            watch(Progress("more features", done, len(names)))

    def calibration_photos(self, spec: DetectorSpec) -> list[str] | None:
        """Those that a detector of this run is calibrated on, or None if it lacks them."""
        if spec.calibrated is None:
            return [held(item) for item in self.plan.calibration]
        return read_json(path) if (path := self._listing(spec)).exists() else None

    def keep_calibration(
        self, spec: DetectorSpec, earlier: list[str], source: Source, watch: Watcher
    ) -> None:
        """Note that `spec` is calibrated on the `earlier` photos and on those of `source`."""
        assert spec.inspection is not None
        scales, names, room = list(spec.inspection.wanted), [], MAX_KEPT_BYTES - self._kept_bytes()
        for photo in self.read(source):
            names.append(name := f"calibration-{digest(photo.pixels).hex()[:16]}")
            self.add(name, photo, scales)
            tiles = (self._picture(key) for s in scales for _, key in self.tiles(name, s))
            if (room := room - sum(path.stat().st_size for path in tiles)) < 0:
                return self.shrink(scales)  # which removes them again
            watch(Progress("keep photos", len(names), len(source)))
        write_json(self._listing(spec), earlier + names)

    def shrink(self, scales: Iterable[int]) -> None:
        """To what `update --defects` needs and cannot make again. It keeps to these `scales`."""
        if not self.plan.validation or not (self.folder / "judged.json").exists():
            return shutil.rmtree(self.folder, ignore_errors=True)
        endings = tuple(f"-at-{scale}" for scale in scales)
        listed = {name for own in self.folder.glob("calibrations/[!.]*") for name in read_json(own)}
        needed = set()
        for path in [*self.folder.glob("photos/[!.]*"), *self.folder.glob("maps/[!.]*")]:
            name = path.stem.rpartition("-at-")[0]
            if not path.stem.endswith(endings) or (name.startswith("calib") and name not in listed):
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

    def _kept_bytes(self) -> int:
        files = [*self.folder.glob("tiles/*.png"), *self.folder.glob("maps/*")]
        return sum(path.stat().st_size for path in files)

    def _extracted(self, key: str) -> Path:
        if not (path := self._picture(key).with_suffix(".safetensors")).exists():
            features = self.observer.features(self.pixels(key), list(self.own.layers))
            write_bytes(path, serialised({name: own.half() for name, own in features.items()}))
        return path

    def _damaged(self) -> NadsError:
        return NadsError(f"{self.folder} is damaged. Delete it, and repeat the run.")

    def _index(self, name: str, scale: int) -> Path:
        return self.folder / "photos" / f"{name}-at-{scale}.json"

    def _picture(self, key: str) -> Path:
        return self.folder / "tiles" / f"{key}.png"

    def _listing(self, spec: DetectorSpec) -> Path:
        key = hashlib.sha256(repr((spec.calibrated, spec.calibration_keys)).encode()).hexdigest()
        return self.folder / "calibrations" / f"{key[:16]}.json"


def good(item: int) -> str:
    return f"good-{item}"


def held(item: int) -> str:
    """A calibration photo. It is cached only once the members are settled."""
    return f"held-{item}"
