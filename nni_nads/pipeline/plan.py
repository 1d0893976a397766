"""What a run decides once, on first sight of the data: shapes, splits and each view's settings."""

import hashlib
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from .. import presets
from ..data.batches import read_batches
from ..data.source import Shape, Source
from ..detection import migrations
from ..detection.spaces import find_space
from ..detection.storage import named_if_damaged
from ..errors import NadsError
from ..files import read_versioned
from ..flow import Flow
from ..progress import Progress, Watcher
from ..scores import planned_scores
from ..settings import Settings
from ..views import View
from ..views.observer import InputSpec
from .inputs import plan_input
from .run import FORMAT, Run
from .splits import held_out_sizes, split

log = logging.getLogger(__name__)

_MAX_HASHED = 100_000
_MAX_NAMED = 10
_VIEW_OF_FORM = {"image": "--features none", "map": "--views map", "vector": "--views vector"}


class Plan(BaseModel):
    format: int = FORMAT
    fingerprint: str
    input: InputSpec
    views: dict[str, Settings]
    training: list[int]
    validation: list[int]
    calibration: list[int]
    unreadable: dict[str, str]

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


def make_plan(run: Run, source: Source, watch: Watcher) -> Plan:
    settings = run.settings
    held_out_sizes(len(source), settings.false_alarm_rate)  # too few: say so before any download
    spec = plan_input(settings, source.shape)
    for name, view in spec.views.items():
        planned_scores(settings, view)  # refuses an unknown name
        _check_space(presets.for_view(settings, view, len(source)), name, view)
    limit = presets.max_items(settings, spec.backbone is not None)
    chosen = np.sort(np.random.default_rng(run.seed("sample")).permutation(len(source))[:limit])
    if len(chosen) < len(source):
        log.info(f"Using a random {len(chosen):,} of {len(source):,} items (setting max_items).")

    items, unreadable = _distinct_readable(source, chosen, spec.shape, watch)
    groups = [source.groups[i] for i in items] if settings.keep_folders else items
    parts = split(items, groups, settings.false_alarm_rate, run.seed("split"))
    views = {name: presets.for_view(settings, v, len(parts[0])) for name, v in spec.views.items()}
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


def space_sizes(settings: Settings) -> dict[str, Any]:
    keys = {"levels", "depth", "width", "shared_cells"}
    if settings.extra_operations:  # a user's own space need not take them
        keys.add("extra_operations")
    return settings.model_dump(include=keys)


def build_space(settings: Settings, shape: Shape, **sizes: int) -> Any:
    return find_space(settings.space)(shape, **space_sizes(settings) | sizes)


def _check_space(settings: Settings, name: str, view: View) -> None:
    """A space that cannot model its view is refused before any work is kept."""
    kind: Any = find_space(settings.space)
    refusal = f"The space {settings.space!r} does not fit the view {name!r}"
    if view.form not in getattr(kind, "takes", Flow.takes):
        fitting = " or ".join(_VIEW_OF_FORM[form] for form in kind.takes)
        raise NadsError(
            f"{refusal}, since it takes no {view.form}. Leave `space` out, or model only what it "
            f"takes, with {fitting}."
        )
    try:
        with torch.no_grad():
            build_space(settings, view.shape, depth=1).random()(torch.full((2, *view.shape), 0.5))
    except NadsError:
        raise
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise NadsError(f"{refusal}, whose shape is {view.shape}: {error}") from error


def _distinct_readable(
    source: Source, indices: np.ndarray, shape: Shape, watch: Watcher
) -> tuple[list[int], dict[str, str]]:
    """Exact duplicates count once, so that none can straddle two splits."""
    first_of: dict[bytes, int] = {}
    unreadable = {}
    chosen, step = source.subset(indices), max(1, min(1024, 2**21 // math.prod(shape)))
    for positions, values, errors in read_batches(chosen, shape, step):
        for position, item in zip(positions, values.numpy(), strict=True):
            if position in errors:
                unreadable[chosen.names[position]] = errors[position]
            else:
                first_of.setdefault(hashlib.sha256(item.tobytes()).digest(), int(indices[position]))
        watch(Progress("read", positions.stop, len(indices)))

    for name, cause in list(unreadable.items())[:_MAX_NAMED]:
        log.warning(f"Left out {name}: {cause}")
    if len(unreadable) > _MAX_NAMED:
        log.warning(f"Left out {len(unreadable) - _MAX_NAMED} more; plan.json names them.")
    if duplicates := len(indices) - len(unreadable) - len(first_of):
        log.info(f"Left out {duplicates:,} exact duplicates.")
    return list(first_of.values()), unreadable
