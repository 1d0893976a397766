"""Every setting of a run, in one validated object. YAML, flags and Python arguments all fill it."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from .data.names import resolve
from .errors import NadsError

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Side = Annotated[int, Field(ge=2, le=2048)]
Optimizer = Literal["soap", "adam"]
Preset = Literal["quick", "standard", "paper"]
Rate = Annotated[float, Field(gt=0, lt=1)]
Unit = Literal["nats", "bits_per_dim"]


class Settings(BaseModel):
    """The defaults are those of the `quick` preset on pixels; `presets.py` holds the others."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Data
    data: str | None = None
    inliers: str | None = Field(default=None, description="Normal data to evaluate on.")
    outliers: tuple[str, ...] = ()
    out: str | None = None
    defects: str | None = Field(
        default=None, description="A few known bad photos, which guide the search."
    )
    smallest_defect: Annotated[float, Field(ge=1)] | None = Field(
        default=None, description="The width, in pixels, of the smallest defect to find."
    )
    objective: Literal["auto", "defects", "likelihood"] = Field(
        default="auto", description="What the search raises: defects or likelihood (the paper's)."
    )
    preset: Preset = Field(default="quick", description="quick, standard or paper.")
    seed: Annotated[int, Field(ge=0)] = 0
    features: str = Field(
        default="auto", description="A backbone such as dinov2-small; none for pixels."
    )
    views: tuple[str, ...] = Field(
        default=(), description="What to model, such as map,pixels; else it follows from features."
    )
    size: tuple[Side, Side] | None = Field(
        default=None, description="The resolution: 224, or 192x256."
    )
    bits: Annotated[int, Field(ge=1, le=8)] = 8
    max_items: Count = 20_000
    keep_folders: bool = Field(default=False, description="Keep each subfolder within one split.")

    # The flow
    space: str = "glow"
    levels: Count = 2
    depth: Count = 4
    width: Count = 32
    shared_cells: bool = False
    extra_operations: tuple[str, ...] = Field(
        default=(), description="Installed operations that each edge may choose, beside ours."
    )

    # The search
    strategy: Literal["nads", "darts", "gumbel-darts", "uniform", "fixed"] = "nads"
    search_steps: Count = 1500
    search_batch_size: Count = 8
    samples: Count = 4
    temperature: Positive = 1.5
    final_temperature: Positive = 0.5
    search_lambda: NonNegative = 1.0
    search_unit: Unit = "bits_per_dim"
    arc_learning_rate: NonNegative = 0.03
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.0
    entropy_floor: NonNegative = 0.0
    estimator: Literal["relaxed", "hard"] = "hard"
    prune_below: Annotated[float, Field(ge=0, lt=1)] = 0.0

    # The members
    members: Annotated[int, Field(ge=1, le=100)] = 5
    member_steps: Count = 2500
    batch_size: Count = 16
    learning_rate: Positive = 1e-2
    optimizer: Optimizer = "soap"
    decay: bool = True
    warm_start: bool = True

    # The detector
    weighting: Literal["uniform", "probability"] = "uniform"
    score_lambda: NonNegative = 1.0
    score_unit: Unit = "nats"
    extra_scores: tuple[str, ...] = Field(
        default=(), description="Installed scores to fit and calibrate, beside ours."
    )
    false_alarm_rate: Rate = Field(default=0.05, description="The share of normal items to flag.")

    # The hardware
    devices: Count = 1
    precision: Literal["float32", "bfloat16"] = "float32"
    recompute: bool | None = None

    @field_validator("data", "inliers", "defects", "out", "features", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("outliers", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        values = [value] if isinstance(value, str | Path) else value or ()
        return (
            [cls._path_as_text(v) for v in values] if isinstance(values, list | tuple) else values
        )

    @field_validator("views", "extra_operations", "extra_scores", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("size", mode="before")
    @classmethod
    def _height_and_width(cls, value: Any) -> Any:
        sides = str(value).lower().split("x") if isinstance(value, int | str) else value
        return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        """Validate a user's keys. Dashes count as underscores, and None leaves a key unset."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        for key in values.keys() - cls.model_fields.keys():
            nearest = difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0)[0]
            raise NadsError(f"Unknown setting {key!r}. Did you mean {nearest!r}?")
        try:
            settings = cls(**{key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            raise NadsError(f"Bad setting {key}={values[key]!r}: {problem['msg']}.") from None
        if bool(settings.inliers) != bool(settings.outliers):
            raise NadsError("Give both inliers and outliers to evaluate on, or neither.")
        return settings

    def given(self) -> dict[str, Any]:
        """The keys that were set, as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def anchored(self, base: Path) -> "Settings":
        """With relative paths taken from `base`, so that they hold in any working directory."""
        values = self.given()
        for key in ("data", "inliers", "defects"):
            if key in values:
                values[key] = resolve(values[key], base)
        if self.outliers:
            values["outliers"] = [resolve(text, base) for text in self.outliers]
        if self.out is not None:
            values["out"] = str((base / Path(self.out).expanduser()).resolve())
        backbone, plus, pixels = self.features.partition("+")
        if backbone not in ("", "auto", "none") and (base / backbone).is_dir():
            values["features"] = f"{(base / backbone).resolve()}{plus}{pixels}"
        return Settings(**values)
