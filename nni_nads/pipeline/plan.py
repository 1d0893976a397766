"""What a run decides once, on first sight of the data: shapes, splits and each view's settings."""

import hashlib
import importlib.util
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from .. import presets
from ..data.source import Shape, Source
from ..detection.observer import load_backbone
from ..detection.spaces import find_space
from ..detection.spec import BackboneSpec, InputSpec, View
from ..errors import NadsError
from ..files import read_versioned
from ..progress import Progress, Watcher
from ..settings import Settings
from .run import FORMAT, Run
from .splits import held_out_sizes, split

log = logging.getLogger(__name__)

MAX_VECTOR_LENGTH = 8192  # each member holds a square matrix of this side
_MAX_HASHED = 100_000
_MAX_NAMED = 10
_PIXELS_A_POSITION = 8


class Plan(BaseModel):
    format: int = FORMAT
    fingerprint: str
    input: InputSpec
    views: dict[View, Settings]
    training: list[int]
    validation: list[int]
    calibration: list[int]
    unreadable: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Plan":
        record = read_versioned(path, FORMAT)
        for settings in record["views"].values():
            settings.setdefault("optimizer", "adam")  # which is what such a run's checkpoints hold
        return cls.model_validate(record)

    @property
    def items(self) -> list[int]:
        """In the order of the cache."""
        return self.training + self.validation + self.calibration

    def rows(self, part: str) -> range:
        """The cache's rows of "training", "validation" or "calibration"."""
        first, second = len(self.training), len(self.training) + len(self.validation)
        ends = {"training": (0, first), "validation": (first, second)}
        return range(*ends.get(part, (second, len(self.items))))


def make_plan(run: Run, source: Source, watch: Watcher) -> Plan:
    settings = run.settings
    held_out_sizes(len(source), settings.false_alarm_rate)  # too few: say so before any download
    spec = _input_spec(settings, source.shape)
    limit = presets.max_items(settings, spec.backbone is not None)
    chosen = np.sort(np.random.default_rng(run.seed("sample")).permutation(len(source))[:limit])
    if len(chosen) < len(source):
        log.info(f"Using a random {len(chosen):,} of {len(source):,} items (setting max_items).")

    items, unreadable = _distinct_readable(source, chosen, spec.shape, watch)
    groups = [source.groups[i] for i in items] if settings.keep_folders else items
    parts = split(items, groups, settings.false_alarm_rate, run.seed("split"))
    views = {
        v: presets.for_view(settings, v, shape, len(parts[0])) for v, shape in spec.views.items()
    }
    for view, own in views.items():
        build_space(own, spec.views[view], depth=1)  # a bad space or size fails before work is kept
    return Plan(
        fingerprint=fingerprint(source),
        input=spec,
        views=views,
        training=parts[0],
        validation=parts[1],
        calibration=parts[2],
        unreadable=unreadable,
    )


def fingerprint(source: Source) -> str:
    """Of every item; of a huge set, of evenly spaced ones, which also shift if its size changes."""
    indices = np.linspace(0, len(source) - 1, min(len(source), _MAX_HASHED)).round().astype(int)
    return source.subset(indices).fingerprint()


def space_sizes(settings: Settings) -> dict[str, int | bool]:
    return settings.model_dump(include={"levels", "depth", "width", "shared_cells"})


def build_space(settings: Settings, shape: Shape, **sizes: int) -> Any:
    return find_space(settings.space)(shape, **space_sizes(settings) | sizes)


def _input_spec(settings: Settings, native: Shape) -> InputSpec:
    if len(native) == 1:
        if settings.features not in ("auto", "none") or settings.size:
            raise NadsError(
                "`features` and `size` apply to images, but the data is rows of numbers."
            )
        if native[0] > MAX_VECTOR_LENGTH:
            raise NadsError(
                f"Rows may hold {MAX_VECTOR_LENGTH} numbers, but these hold {native[0]}."
            )
        return InputSpec(shape=native, views={"vector": native}, precision=settings.precision)

    features = (
        _default_features(settings, native) if settings.features == "auto" else settings.features
    )
    side = presets.PIXEL_SIDE[settings.preset]
    small = (side, side) if settings.preset == "paper" else _shrunk(native[1:], side)
    if features in ("none", "pixels"):
        shape = (native[0], *(settings.size or small))
        return InputSpec(shape=shape, views={"pixels": shape}, precision=settings.precision)

    backbone = load_backbone(features.removesuffix("+pixels"), settings.precision)
    shape = (3, *(settings.size or (presets.BACKBONE_SIDE, presets.BACKBONE_SIDE)))
    vector, feature_map = backbone(torch.zeros(1, *shape, dtype=torch.uint8))
    grid = feature_map.shape[2:]
    if settings.size is None:  # enlarging small images gives the map no finer detail
        grid = [
            min(n, max(4, side // _PIXELS_A_POSITION))
            for n, side in zip(grid, native[1:], strict=True)
        ]
    views: dict[View, Shape] = {"vector": vector.shape[1:], "map": (feature_map.shape[1], *grid)}
    if features.endswith("+pixels"):
        shape = (native[0], *shape[1:])
        views["pixels"] = (native[0], *small)
    recorded = BackboneSpec(name=backbone.name, digest=backbone.digest)
    return InputSpec(shape=shape, views=views, backbone=recorded, precision=settings.precision)


def _default_features(settings: Settings, native: Shape) -> str:
    is_photo = min(native[1:]) >= (32 if native[0] == 3 else 64)
    if settings.preset == "paper" or "space" in settings.model_fields_set or not is_photo:
        return "none"
    if importlib.util.find_spec("transformers") is None:
        log.warning("Modelling pixels alone. For photos, the extra `features` does far better.")
        return "none"
    return presets.DEFAULT_BACKBONE


def _shrunk(size: Shape, side: int) -> Shape:
    """At most the area of a square of `side`, in about the same proportions."""
    scale = side / math.sqrt(size[0] * size[1])
    return size if scale >= 1 else tuple(max(4, 4 * round(s * scale / 4)) for s in size)


def _distinct_readable(
    source: Source, indices: np.ndarray, shape: Shape, watch: Watcher
) -> tuple[list[int], dict[str, str]]:
    """Exact duplicates count once, so that none can straddle two splits."""
    first_of: dict[bytes, int] = {}
    unreadable = {}
    step = max(1, min(1024, 2**23 // math.prod(shape)))
    for start in range(0, len(indices), step):
        batch = indices[start : start + step].tolist()
        values, errors = source.read(batch, shape)
        for position, (index, item) in enumerate(zip(batch, values.numpy(), strict=True)):
            if position in errors:
                unreadable[source.names[index]] = errors[position]
            else:
                first_of.setdefault(hashlib.sha256(item.tobytes()).digest(), index)
        watch(Progress("read", start + len(batch), len(indices)))

    for name, cause in list(unreadable.items())[:_MAX_NAMED]:
        log.warning(f"Left out {name}: {cause}")
    if len(unreadable) > _MAX_NAMED:
        log.warning(f"Left out {len(unreadable) - _MAX_NAMED} more; plan.json names them.")
    if duplicates := len(indices) - len(unreadable) - len(first_of):
        log.info(f"Left out {duplicates:,} exact duplicates.")
    return list(first_of.values()), unreadable
