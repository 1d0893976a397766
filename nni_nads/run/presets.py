"""What each preset means for each kind of ensemble. A key that the user set always wins."""

import math
from typing import Any, NamedTuple

from ..settings import Preset, Settings

# A flow over features starts from its Gaussian, so it needs no shared weights to start from.
_FEATURES = {
    "levels": 1, "depth": 2, "estimator": "relaxed", "optimizer": "adam", "warm_start": False,
}  # fmt: skip
_VECTOR = _FEATURES | {"space": "vector", "learning_rate": 1e-3}
_MAP = _FEATURES | {"space": "feature-map", "learning_rate": 2e-3}

# The paper states neither a width nor the unit of WAIC.
_PAPER = {
    "levels": 4, "depth": 32, "width": 64, "learning_rate": 1e-5, "decay": False,
    "search_steps": 10_000, "search_batch_size": 4, "arc_learning_rate": 1e-5,
    "estimator": "relaxed", "temperature": 1.5, "final_temperature": 1.5, "entropy_floor": 0.0,
    "search_lambda": 1.0, "search_unit": "bits_per_dim",
    "member_steps": 150_000, "batch_size": 4, "warm_start": False, "weighting": "probability",
    "optimizer": "adam",
}  # fmt: skip

Presets = dict[Preset, dict[str, Any]]

PIXELS: Presets = {
    "quick": {},
    "standard": {
        "levels": 3, "depth": 6, "width": 48, "learning_rate": 4e-3,
        "search_steps": 5000, "member_steps": 4500, "batch_size": 32,
    },
    "paper": _PAPER | {"space": "glow"},
}  # fmt: skip
# For a space whose draws are near its likeliest architecture, so that members can train as one.
_SHARING: Presets = {
    "quick": {
        "depth": 8, "search_steps": 400, "arc_learning_rate": 0.06,
        "member_steps": 1700, "shared_training": 0.85, "weight_decay": 0.2,
    },
    "standard": {"shared_training": 0.85, "weight_decay": 0.2},
    "paper": {},
}  # fmt: skip
VECTOR: Presets = {
    "quick": _VECTOR | {
        "search_steps": 100, "search_batch_size": 64, "member_steps": 600, "batch_size": 128,
    },
    "standard": _VECTOR | {
        "depth": 6, "width": 64,
        "search_steps": 1000, "search_batch_size": 64, "member_steps": 5000, "batch_size": 128,
    },
    "paper": _PAPER | {"space": "vector"},
}  # fmt: skip
MAP: Presets = {
    "quick": _MAP | {
        "search_steps": 40, "search_batch_size": 2, "member_steps": 150, "batch_size": 4,
    },
    "standard": _MAP | {
        "depth": 4, "width": 64,
        "search_steps": 400, "search_batch_size": 2, "member_steps": 1500, "batch_size": 8,
    },
    "paper": _PAPER | {"space": "feature-map"},
}  # fmt: skip

_OF_FORM = {"image": PIXELS, "vector": VECTOR, "map": MAP}


class PhotoBudget(NamedTuple):
    bank_size: int  # the patches of a memory bank, for each kind of product
    patches: int  # of all the good photos that are used, at the finest scale


_STANDARD = PhotoBudget(32_768, 2_150_000)
PHOTOS = {"quick": PhotoBudget(8192, 500_000), "standard": _STANDARD, "paper": _STANDARD}

# Keys for which leaving them out may mean something other than the default of `Settings`.
VARIES = {"max_items", "precision"}.union(
    *PIXELS.values(), *_SHARING.values(), *VECTOR.values(), *MAP.values()
)

_MAX_ITEMS = {  # (on pixels alone, with a backbone)
    "quick": (20_000, 2_000),
    "standard": (100_000, 10_000),
    "paper": (1_000_000, 50_000),
}
_MAX_EPOCHS = {"quick": 25, "standard": 100}  # so that little data takes little time
_MIN_STEPS = 30

PIXEL_SIDE = {"quick": 32, "standard": 32, "paper": 64}  # larger images shrink to this area
MAX_DEFECTS = 200  # known ones
BACKBONE_SIDE = 224
DEFAULT_BACKBONE = "dinov2-small"


def max_items(settings: Settings, has_backbone: bool) -> int:
    """Return how many of the normal items a run uses at most."""
    if "max_items" in settings.model_fields_set:
        return settings.max_items
    return _MAX_ITEMS[settings.preset][has_backbone]


def for_flows(
    settings: Settings, form: str, shape: tuple[int, ...], examples: int, draws_alike: bool
) -> Settings:
    """Fill the keys that the user left out, for so many examples of that form and shape."""
    given = settings.given()
    preset = Settings().model_dump() | _OF_FORM[form][settings.preset]
    if form == "image":
        if draws_alike:
            preset |= _SHARING[settings.preset]
        preset["levels"] = min(preset["levels"], max(1, int(math.log2(min(shape[1:]))) - 1))
    values: dict[str, Any] = preset | given
    if epochs := _MAX_EPOCHS.get(settings.preset):
        share = min(1.0, epochs * examples / (preset["batch_size"] * preset["member_steps"]))
        for key in {"search_steps", "member_steps"} - given.keys():
            values[key] = max(_MIN_STEPS, round(share * values[key]))
    return Settings(**values)
