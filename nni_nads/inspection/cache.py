"""The cache of a run's photos: their tiles, and while the run lasts the features of those.

The features are most of a fit's cost, and ten times as large as the tiles.
"""

import io
import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from ..common import hardware
from ..common.files import named_if_damaged, read_json, write_bytes, write_json
from ..common.progress import Progress, Watcher
from ..common.tensors import serialised
from ..data.decoding import decode_file
from ..data.pixels import as_pil
from ..data.repeats import digest
from ..data.source import Source
from ..errors import NadsError
from ..extractors.frame import FRAME
from .catalogue import Catalogue, Entry
from .member import MemberSpec, wanted_by
from .reading import Batch, Features, PhotoExtraction, Wanted
from .tiling import Photo, Tile

log = logging.getLogger(__name__)

MAX_KEPT_BYTES = 500_000_000  # of tiles, in a finished run


class PhotoCache:
    """Stores tiles under the hash of their pixels, so that photos which share one store it once."""

    def __init__(
        self, folder: Path, extraction: PhotoExtraction, members: Sequence[MemberSpec]
    ) -> None:
        self.folder, self.extraction, self.spec = folder, extraction, extraction.spec
        self.catalogue_file = folder / "catalogue.json"
        self.device = hardware.device()  # asking takes as long as reading a tile
        # The first member's features and the frame's figures describe a photo as a whole.
        scale, frame = members[0].scale, self.spec.extractors.keys() & {FRAME}
        self.describing: Wanted = {scale: [members[0].extractor, *frame]}
        self.wanted = dict(wanted_by(members))
        self.wanted[scale] = [*self.wanted[scale], *frame]

    def catalogue(self) -> Catalogue:
        with named_if_damaged(self.catalogue_file):
            return Catalogue.model_validate(read_json(self.catalogue_file))

    def read(self, source: Source) -> Iterator[Photo]:
        for name, photo in zip(source.names, self.spec.photos(source), strict=True):
            if isinstance(photo, NadsError):
                raise NadsError(f"Cannot read {name} any more: {photo}")
            yield photo

    def add(self, entries: Iterable[Entry], photos: Iterable[Photo]) -> Iterator[Entry]:
        """Store the tiles of one photo for each entry, and yield the entry once that is done."""
        for entry, photo in zip(entries, photos, strict=True):
            for scale in self.wanted:
                cut = self.spec.tiling.cut(photo.batch(), photo.size, scale)
                keys = [self._store(pixels) for _, pixels in cut]
                pose = None if photo.pose is None else photo.pose.tolist()
                index = {"size": photo.size, "keys": keys, "pose": pose}
                write_bytes(self._index(entry, scale), json.dumps(index).encode(), tidy=False)
            yield entry

    def extract(self, entries: Iterable[Entry], count: int, watch: Watcher) -> None:
        """Compute and store the features of the photos' tiles, where they are missing."""
        for done, entry in enumerate(entries, 1):
            for scale, names in self.wanted.items():
                for _, key in self.tiles(entry, scale):
                    if not self._features(key).exists():
                        self._extract(key, names)
            watch(Progress("features", done, count))

    def tiles(self, entry: Entry, scale: int) -> list[tuple[Tile, str]]:
        """Return a photo's tiles, each with the key of its features."""
        index = read_json(self._index(entry, scale))
        tiles = self.spec.tiling.tiles(tuple(index["size"]), scale)
        return list(zip(tiles, index["keys"], strict=True))

    def grid(self, key: str, extractor: str) -> Tensor:
        """Return a tile's features, of shape (1, channels, height, width)."""
        if (stored := self._stored(key, extractor)) is None:
            stored = self._extract(key, list(self.spec.extractors))[extractor]
        # Densities read patch by patch, which takes half as long in this order.
        return stored.to(self.device, torch.float32, memory_format=torch.channels_last)

    def features(self, entry: Entry, wanted: Wanted) -> Iterator[Features]:
        for scale, names in wanted.items():
            for tile, key in self.tiles(entry, scale):
                yield Features(tile, {name: self.grid(key, name) for name in names})

    def features_for(self, entry: Entry, member: MemberSpec) -> Iterator[Features]:
        return self.features(entry, wanted_by([member]))

    def batches(
        self, entries: Sequence[Entry], maps: Mapping[Entry, Sequence[Tensor]]
    ) -> Iterator[Batch]:
        """Yield each photo, to be scored as if it were new, or by its `maps` if they are known."""
        for k, entry in enumerate(entries):
            pose = read_json(self._index(entry, next(iter(self.wanted)))).get("pose")
            yield Batch(
                range(k, k + 1),
                self.features(entry, self.describing if entry in maps else self.wanted),
                poses=[] if pose is None else [torch.tensor(pose)],
                without=entry.related,
                maps=[x.to(self.device) for x in maps.get(entry, ())],
            )

    def size(self, entries: Iterable[Entry]) -> int:
        """Return the bytes that it takes to keep these photos."""
        return sum(path.stat().st_size for path in self._files(entries))

    def keep(self, catalogue: Catalogue) -> None:
        """Delete all but the tiles of the catalogue's photos, which an update needs."""
        write_json(self.catalogue_file, catalogue.model_dump())
        for path in set(self.folder.glob("*/*")) - self._files(catalogue.entries):
            path.unlink()
        if self.size(catalogue.entries) > MAX_KEPT_BYTES:
            shutil.rmtree(self.folder)
            log.info(
                f"The run's photos take over {MAX_KEPT_BYTES // 10**6} MB, and are not kept. To "
                "use known defects, fit again with --defects."
            )

    def _files(self, entries: Iterable[Entry]) -> set[Path]:
        pairs = list(product(entries, self.wanted))
        keys = {key for pair in pairs for _, key in self.tiles(*pair)}
        # A run of format 2 has the features alone.
        tiles = [p if (p := self._picture(key)).exists() else self._features(key) for key in keys]
        return {*tiles, *(self._index(*pair) for pair in pairs)}

    def _store(self, pixels: Tensor) -> str:
        key = digest(pixels.numpy()).hex()[:32]
        if not (path := self._picture(key)).exists():
            picture = as_pil(pixels[0].permute(1, 2, 0).numpy())
            picture.save(content := io.BytesIO(), "png", compress_level=1)
            write_bytes(path, content.getvalue(), tidy=False)
        return key

    def _extract(self, key: str, names: Sequence[str]) -> dict[str, Tensor]:
        try:
            pixels = decode_file(self._picture(key))
        except (OSError, NadsError) as error:
            raise self._damaged() from error
        grids = self.extraction(Photo(pixels, pixels.shape[:2]).batch().to(self.device), names)
        stored = {k: x.to(getattr(torch, self.spec.extractors[k].dtype)) for k, x in grids.items()}
        write_bytes(self._features(key), serialised(stored), tidy=False)
        return stored

    def _stored(self, key: str, extractor: str) -> Tensor | None:
        if not (path := self._features(key)).exists():
            return None
        try:
            with safetensors.safe_open(path, "pt") as file:
                return file.get_tensor(extractor) if extractor in set(file.keys()) else None
        except (OSError, safetensors.SafetensorError) as error:
            raise self._damaged() from error

    def _damaged(self) -> NadsError:
        return NadsError(f"{self.folder} is damaged. Delete it, and repeat the run.")

    def _index(self, entry: Entry, scale: int) -> Path:
        return self.folder / "photos" / f"{entry.name}-at-{scale}.json"

    def _picture(self, key: str) -> Path:
        return self.folder / "tiles" / f"{key}.png"

    def _features(self, key: str) -> Path:
        return self._picture(key).with_suffix(".safetensors")
