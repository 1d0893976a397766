"""Where a defect lies: a photo's boxes, and its mask and overlay as files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.source import Source
from ..detection.findings import Finding
from ..files import write_bytes
from ..report.pictures import overlay, png


@dataclass
class Marks:
    source: Source  # as it is shown
    masks: Path | None
    overlays: Path | None
    with_boxes: bool

    @property
    def are_wanted(self) -> bool:
        return bool(self.masks or self.overlays or self.with_boxes)

    def add(self, found: Finding) -> list[list[int]]:
        """Write the pictures that were asked for, and give the boxes if those were."""
        if found.error:
            return []
        if self.masks:
            mask = Image.fromarray(found.mask.astype(np.uint8) * 255)
            write_bytes(self.masks / f"{self._name(found.index)}_mask.png", png(mask))
        if self.overlays:
            photo = self.source.whole(found.index)
            picture = overlay(photo, found.heat / found.heat_threshold, found.mask)
            write_bytes(self.overlays / f"{self._name(found.index)}_overlay.png", png(picture))
        return found.boxes.tolist() if self.with_boxes and found.outlier else []

    def _name(self, index: int) -> str:
        name = self.source.names[index]
        return _stem(name) if self._is_first_of_its_stem[index] else name  # a.png beside a.jpg

    @cached_property
    def _is_first_of_its_stem(self) -> np.ndarray:
        """Among all items, so that shards agree."""
        stems = np.fromiter((hash(_stem(name)) for name in self.source.names), np.int64)
        is_first = np.zeros(len(stems), bool)
        is_first[np.unique(stems, return_index=True)[1]] = True
        return is_first


def _stem(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and "/" not in suffix else name
