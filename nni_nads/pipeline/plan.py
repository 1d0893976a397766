"""What a run decides once, on first sight of the data."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from ..data.source import Shape, Source
from ..densities.spaces import find_space
from ..detection.spec import FLOW, MemberSpec, Recipe, label_of
from ..detection.storage import named_if_damaged
from ..extractors.extraction import InputSpec
from ..extractors.tiling import Size
from ..files import read_versioned
from ..migrations import runs
from ..presets import Budget
from ..settings import Settings
from .run import FORMAT

PHOTO, WHOLE = "photo", "whole"  # the ensembles searched for defects; flows' go by extractor
_MAX_HASHED = 100_000
_MIN_AT_A_SCALE = 4  # photos, however large they are


class EnsemblePlan(BaseModel):
    choices: dict[str, list[str]]  # the candidates for the fields of a `MemberSpec`
    settings: Settings  # of its search; and of its members, if those are flows

    @property
    def is_of_flows(self) -> bool:
        """Those are searched by likelihood, and any other ensemble by labels."""
        return self.choices["density"] == [FLOW]

    @property
    def scales(self) -> list[int]:
        return [int(scale) for scale in self.choices.get("scale", ["0"])]

    def member(self, **chosen: Any) -> MemberSpec:
        """With the first candidate of whatever is not `chosen`."""
        return MemberSpec.model_validate({k: own[0] for k, own in self.choices.items()} | chosen)

    @property
    def every_choice(self) -> dict[str, list[str]]:
        """With the scales first, of which whole items have one."""
        return {"scale": ["0"]} | self.choices

    def candidates(self) -> list[MemberSpec]:
        """Every member that these choices allow."""
        rows = product(*self.choices.values())
        return [self.member(**dict(zip(self.choices, own, strict=True))) for own in rows]

    def members(self, architecture: Mapping[str, str], count: int) -> list[MemberSpec]:
        """Of an architecture of `DefectSpace`."""
        fields = [field for field, own in self.choices.items() if len(own) > 1]
        return [
            self.member(**{field: architecture[label_of(field, k)] for field in fields})
            for k in range(count)
        ]


class Plan(BaseModel):
    format: int = FORMAT
    recipe: Recipe
    fingerprint: str
    defects: str | None = None  # the fingerprint of the known ones
    input: InputSpec
    ensembles: dict[str, EnsemblePlan]
    budget: Budget
    training: list[int] = []
    validation: list[int] = []
    calibration: list[int] = []  # empty for photos, which all train and are cross-fitted
    groups: dict[int, int] = {}  # of near duplicates, by item; any other item is its own
    overlapped: dict[int, list[int]] = {}  # the other groups that show a piece of an item
    trusted: list[int] = []  # which are never left out as suspects
    sizes: dict[int, Size] = {}  # of tiled photos
    unreadable: dict[str, str]
    seen: list[int] = []  # the keys of the items that train and validate
    calibration_keys: list[int] = []

    @classmethod
    def read(cls, path: Path) -> "Plan":
        with named_if_damaged(path):
            return cls.model_validate(runs.plan(read_versioned(path, FORMAT)))

    @property
    def scales(self) -> list[int]:
        return sorted({scale for own in self.ensembles.values() for scale in own.scales})

    def group(self, item: int) -> int:
        return self.groups.get(item, item)

    def related(self, item: int) -> list[int]:
        """The groups that a density must forget, for `item` to be new to it."""
        return [self.group(item), *self.overlapped.get(item, [])] if item >= 0 else []

    def within(self, items: Sequence[int], scale: int, patches: int) -> list[int]:
        """The first of `items`, as long as they have no more than so many patches together."""
        if (tiling := self.input.tiling) is None:
            return list(items[:patches])
        totals = np.cumsum([tiling.patches(self.sizes[item], scale) for item in items])
        return list(items[: max(_MIN_AT_A_SCALE, int((totals <= patches).sum()))])

    def fitted(self, scale: int) -> list[int]:
        """The training items that candidates at this scale are fitted to."""
        return self.within(self.training, scale, self.budget.training_patches)

    def references(self, scales: Iterable[int]) -> list[int]:
        """The training and validation items of a detector whose members have these scales."""
        if self.input.tiling is None:
            return self.training + self.validation
        return (
            self.within(self.training, max(scales), self.budget.reference_patches) + self.validation
        )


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
