"""Every setting of a run, in one validated object. YAML, flags and Python arguments all fill it."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    field_validator,
)

from .data.names import resolve
from .errors import NadsError

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Side = Annotated[int, Field(ge=2, le=2048)]
Optimizer = Literal["soap", "adam"]
Precision = Literal["float32", "bfloat16", "int8"]
Preset = Literal["quick", "standard", "paper"]
Rate = Annotated[float, Field(gt=0, lt=1)]
Unit = Literal["nats", "bits_per_dim"]


def _text(value: Any) -> str:
    """Accept any file name, since pydantic's `str` refuses one that is not UTF-8."""
    if not isinstance(value, str | Path):
        raise ValueError("it should be a text or a path")
    return str(value)


Text = Annotated[str, PlainValidator(_text), PlainSerializer(lambda text: text, return_type=Any)]


def about(default: Any, description: str) -> Any:
    return Field(default=default, description=description)


class Settings(BaseModel):
    """All settings of a run, with the defaults of the `quick` preset in the paper's space.

    `run/presets.py` holds the other presets, and docs/settings.md explains each key.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Data
    data: Text | None = about(None, "The normal items.")
    defects: Text | None = about(None, "A few known bad photos. Similar ones then score higher.")
    smallest_defect: Annotated[float, Field(ge=1)] | None = about(
        None, "The width, in pixels, of the smallest defect to find."
    )
    latency: Positive | None = about(None, "The milliseconds that one photo may take here.")
    region: Text | None = about(None, "A picture that is white where the detector is to look.")
    exclude: tuple[Text, ...] = about((), "Files, folders or columns to leave out, by a glob.")
    false_alarm_rate: Rate = about(0.05, "The share of normal items to flag.")
    recall: Rate | None = about(None, "Or the share of defects to flag, by the known `defects`.")
    trust: tuple[Text, ...] = about((), "Files or folders that are good, however odd they look.")
    preset: Preset = about("quick", "The budget: minutes, an hour, or the paper's days on GPUs.")
    inliers: Text | None = about(None, "Normal data to evaluate on.")
    outliers: tuple[Text, ...] = about((), "Outlier data to evaluate on.")
    out: Text | None = about(None, "The run folder.")
    objective: Literal["auto", "defects", "likelihood"] = about(
        "auto", "defects fits memory banks, and likelihood searches flows as in the paper."
    )
    seed: Annotated[int, Field(ge=0)] = about(0, "Decides the splits, the search and the training.")
    features: Text = about("auto", "A backbone such as dinov2-small; none for pixels.")
    views: tuple[str, ...] = about((), "Extractors to model by flows, such as map,pixels.")
    size: tuple[Side, Side] | None = about(None, "The resolution: 224, or 192x256.")
    bits: Annotated[int, Field(ge=1, le=8)] = about(8, "The depth that modelled pixels are cut to.")
    max_items: Count = about(20_000, "A larger set is sampled at random.")
    keep_folders: bool = about(False, "Keep each subfolder within one split.")

    # The flow
    space: str = about(
        "adaptive-glow", "The search space: this, glow, plain-glow, feature-map, vector or yours."
    )
    levels: Count = about(2, "How often the flow halves the image's sides.")
    depth: Count = about(4, "Coupling steps in each level.")
    width: Count = about(32, "Channels in a cell; the CPU kernel needs a multiple of 16.")
    extra_operations: tuple[str, ...] = about((), "Installed operations that an edge may choose.")

    # The search
    strategy: Literal["nads", "darts", "gumbel-darts", "uniform", "fixed"] = about(
        "nads", "How the flows' architectures are chosen. The last two do not search."
    )
    extractors: tuple[str, ...] = about(
        (), "Each adds a memory bank of its features to the ensemble."
    )
    densities: tuple[str, ...] = about((), "Each adds a member: gaussian, mixture or yours.")
    search_steps: Count = about(1500, "Steps of the search.")
    search_batch_size: Count = about(8, "Items in a step of the search.")
    samples: Count = about(4, "Architectures drawn in a step.")
    temperature: Positive = about(1.5, "The Gumbel-softmax temperature at the start.")
    final_temperature: Positive = about(0.5, "The Gumbel-softmax temperature at the end.")
    search_lambda: NonNegative = about(1.0, "The variance's weight in the search's WAIC.")
    search_unit: Unit = about("bits_per_dim", "The unit of the log-likelihood in the search.")
    arc_learning_rate: NonNegative = about(0.03, "The learning rate of the architecture logits.")
    entropy_floor: NonNegative = about(0.0, "The least entropy of a choice, in nats.")
    time_weight: NonNegative = about(0.0, "What a doubling of a flow's time costs in the search.")
    estimator: Literal["relaxed", "hard"] = about(
        "hard", "Hard draws run only their own operations; relaxed ones are the paper's."
    )

    # The members
    members: Annotated[int, Field(ge=1, le=100)] = about(5, "The size of the ensemble.")
    member_steps: Count = about(2500, "Steps of each member's training.")
    batch_size: Count = about(16, "Items in a step of a member's training.")
    learning_rate: Positive = about(1e-2, "The weights' learning rate, in the search too.")
    optimizer: Optimizer = about("soap", "The weights' optimiser, in the search too.")
    decay: bool = about(True, "Warm the learning rate up, and then let it fall to zero.")
    weight_decay: NonNegative = about(0.0, "The decay of the convolutions' weights, as in AdamW.")
    warm_start: bool = about(True, "Start members from the search's shared weights.")
    shared_training: Annotated[float, Field(ge=0, lt=1)] = about(
        0.0, "The share of their steps that warm-started members take together, as one flow."
    )

    # The detector
    weighting: Literal["uniform", "probability"] = about("uniform", "How the members are weighted.")
    score_lambda: NonNegative = about(1.0, "The variance's weight in the score waic.")
    score_unit: Unit = about("nats", "The unit of the log-likelihood in the scores.")
    extra_scores: tuple[str, ...] = about((), "Installed scores to fit and calibrate, beside ours.")

    # The hardware
    devices: Count = about(1, "More than one runs DDP.")
    precision: Precision = about(
        "float32", "Photos of one product take int8 on a CPU. bfloat16 applies where it is native."
    )
    recompute: bool | None = about(None, "Recover activations by inversion, to save memory.")

    @field_validator("outliers", "exclude", "trust", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        values = [value] if isinstance(value, str | Path) else value or ()
        if not isinstance(values, list | tuple):
            return values
        texts = list(map(_text, values))
        return [text for k, text in enumerate(texts) if text not in texts[:k]]

    @field_validator("false_alarm_rate", "recall", mode="before")
    @classmethod
    def _as_typed(cls, value: Any) -> Any:
        """Read a numpy rate as it prints: in float32, 0.01 is less, and needs one more item."""
        return str(value) if hasattr(value, "dtype") else value

    @field_validator(
        "views", "extractors", "densities", "extra_operations", "extra_scores", mode="before"
    )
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
        """Return the keys that the user set, as JSON values."""
        values = self.model_dump(exclude_unset=True)  # its JSON mode refuses a Latin-1 file name
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    def anchored(self, base: Path) -> "Settings":
        """Return a copy whose relative paths start at `base`, and so hold in any directory."""
        values = self.given()
        for key in ("data", "inliers", "defects"):
            if key in values:
                values[key] = resolve(values[key], base)
        if self.outliers:
            values["outliers"] = [resolve(text, base) for text in self.outliers]
        for key in values.keys() & {"out", "region"}:
            values[key] = str((base / Path(values[key]).expanduser()).resolve())
        backbone, plus, pixels = self.features.partition("+")
        if backbone not in ("", "auto", "none") and (base / backbone).is_dir():
            values["features"] = f"{(base / backbone).resolve()}{plus}{pixels}"
        return Settings(**values)
