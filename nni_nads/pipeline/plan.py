"""What a run decides once, on first sight of the data: shapes, splits and each view's settings."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from ..backbones.network import Layer
from ..data.source import Shape, Source
from ..detection import migrations
from ..detection.spaces import find_space
from ..detection.storage import named_if_damaged
from ..files import read_versioned
from ..presets import Budget
from ..settings import Settings
from ..views.observer import InputSpec
from ..views.optics import Optics, Size
from .run import FORMAT

_MAX_HASHED = 100_000
_MIN_TRAINING = 4  # photos at each scale, however large they are


class InspectionPlan(BaseModel):
    """What the search for defects decides beforehand."""

    optics: Optics
    scales: list[int]
    layers: dict[str, Layer]
    groups: dict[int, int]  # of near duplicates, by item
    overlapped: dict[int, list[int]] = {}  # the other groups that show a piece of an item
    sizes: dict[int, Size]
    budget: Budget
    search: Settings  # of where and how to look
    flows: Settings  # of each member's cell and weights

    def within(self, items: Sequence[int], scale: int, patches: int, at_least: int) -> list[int]:
        """The first of `items`, as long as they have no more than so many patches together."""
        totals = np.cumsum([math.prod(self.optics.grid(self.sizes[i], scale)) for i in items])
        return list(items[: max(at_least, int((totals <= patches).sum()))])

    def affordable(self, training: Sequence[int], scale: int) -> list[int]:
        return self.within(training, scale, self.budget.training_patches, _MIN_TRAINING)

    def akin(self, item: int) -> list[int]:
        """The groups that a memory must forget, for `item` to be new to it."""
        own = [self.groups[item]] if item in self.groups else []  # copies only calibrate
        return own + self.overlapped.get(item, [])


class Plan(BaseModel):
    format: int = FORMAT
    fingerprint: str
    input: InputSpec
    views: dict[str, Settings]
    training: list[int]
    validation: list[int]
    calibration: list[int]
    unreadable: dict[str, str]
    seen: list[int] = []  # the keys of the items that train and validate
    calibration_keys: list[int] = []
    inspection: InspectionPlan | None = None  # in place of views
    whole: Settings | None = None  # of the search over whole items, beside the one view
    defects: str | None = None  # the fingerprint of the known ones

    @classmethod
    def read(cls, path: Path) -> "Plan":
        with named_if_damaged(path):
            return cls.model_validate(migrations.plan(read_versioned(path, FORMAT)))

    @property
    def items(self) -> list[int]:
        """In the order of the cache."""
        return self.training + self.validation + self.calibration

    def rows(self, part: str) -> range:
        """The cache's rows of "training", "validation" or "calibration"."""
        first, second = len(self.training), len(self.training) + len(self.validation)
        ends = {"training": (0, first), "validation": (first, second)}
        return range(*ends.get(part, (second, len(self.items))))


def fingerprint(source: Source) -> str:
    """Of every item; of a huge set, of evenly spaced ones, which also shift if its size changes."""
    indices = np.linspace(0, len(source) - 1, min(len(source), _MAX_HASHED)).round().astype(int)
    return source.subset(indices).fingerprint()


def space_sizes(settings: Settings) -> dict[str, Any]:
    keys = {"levels", "depth", "width"}
    if settings.extra_operations:  # a user's own space need not take them
        keys.add("extra_operations")
    return settings.model_dump(include=keys)


def build_space(settings: Settings, shape: Shape, **sizes: int) -> Any:
    return find_space(settings.space)(shape, **space_sizes(settings) | sizes)
