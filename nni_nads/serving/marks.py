"""Where a defect lies: a photo's boxes, and its mask and overlay as files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.source import Source
from ..detection.findings import Finding
from ..errors import NadsError
from ..files import remove_drafts, write_bytes, writing
from ..report.pictures import overlay, png
from ..signatures import check_replaceable, signed_png


@dataclass
class Marks:
    source: Source  # as it is shown
    masks: Path | None
    overlays: Path | None
    with_boxes: bool

    @property
    def are_wanted(self) -> bool:
        return bool(self.masks or self.overlays or self.with_boxes)

    def files(self, index: int) -> dict[str, Path]:
        """Of one item, by their kind."""
        folders = {"mask": self.masks, "overlay": self.overlays}
        return {k: own / f"{self._name(index)}_{k}.png" for k, own in folders.items() if own}

    def prepare(self, span: range) -> None:
        """Refuse, before the work, a file that `add` would refuse. Tidy up after a killed run."""
        folders = set()
        for index in span if self.masks or self.overlays else ():
            for kind, path in self.files(index).items():
                self._check(kind, path)
                folders.add(path.parent)
        for folder in folders:
            remove_drafts(folder)

    def add(self, found: Finding) -> list[list[int]]:
        """Write the pictures that were asked for, and give the boxes if those were."""
        for kind, path in self.files(found.index).items():
            self._check(kind, path)
            if found.error:
                with writing(path):
                    path.unlink(missing_ok=True)  # it would be of an earlier photo of that name
            else:
                write_bytes(path, signed_png(png(self._picture(kind, found))), tidy=False)
        return found.boxes.tolist() if self.with_boxes and found.outlier else []

    def _picture(self, kind: str, found: Finding) -> Image.Image:
        if kind == "mask":
            return Image.fromarray(found.mask.astype(np.uint8) * 255)
        photo = self.source.whole(found.index)
        return overlay(photo, found.heat / found.tinted_from, found.mask)

    def _check(self, kind: str, path: Path) -> None:
        folder = self.masks if kind == "mask" else self.overlays
        assert folder is not None
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            raise NadsError(f"A link leads {path} out of {folder}. Choose another folder.")
        check_replaceable(path)

    def _name(self, index: int) -> str:
        name = self._names[index]
        return _stem(name) if self._is_first_of_its_stem[index] else name  # a.png beside a.jpg

    @cached_property
    def _names(self) -> Sequence[str]:
        """A list may reach up by "..". Its photos go by the folder that really holds them all."""
        if not any(".." in name.split("/") for name in self.source.names):
            return self.source.names
        paths = [own for own in map(self.source.path, range(len(self.source))) if own]
        folders = [path.parent.resolve() for path in paths]
        root = os.path.commonpath(folders)
        return [
            (folder.relative_to(root) / path.name).as_posix()
            for folder, path in zip(folders, paths, strict=True)
        ]

    @cached_property
    def _is_first_of_its_stem(self) -> np.ndarray:
        """Among all items, so that shards agree."""
        stems = np.fromiter((hash(_stem(name)) for name in self._names), np.int64)
        is_first = np.zeros(len(stems), bool)
        is_first[np.unique(stems, return_index=True)[1]] = True
        return is_first


def _stem(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and "/" not in suffix else name
