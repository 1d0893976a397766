"""The JSON half of a stored detector. It alone, with the weights, decides every score."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from ..settings import Unit

FORMAT = 1

View = Literal["pixels", "vector", "map"]


class BackboneSpec(BaseModel):
    name: str
    digest: str  # SHA-256 of its weights


class InputSpec(BaseModel):
    """How an item becomes the views that flows are fitted to."""

    shape: tuple[int, ...]  # items are read at this shape
    views: dict[View, tuple[int, ...]]
    backbone: BackboneSpec | None = None
    precision: Literal["float32", "bfloat16"] = "float32"


class EnsembleSpec(BaseModel):
    space: str
    sizes: dict[str, Any]  # the space's keyword arguments
    architectures: list[dict[str, Any]]
    weights: list[float]
    distribution: dict[str, Any]
    bits: int
    score_lambda: float
    score_unit: Unit


class Term(BaseModel):
    """One part of the `default` score, which is the largest of its parts."""

    view: View
    score: str


class DetectorSpec(BaseModel):
    format: int = FORMAT
    settings: dict[str, Any]  # as the user gave them, for the record
    input: InputSpec
    ensembles: dict[View, EnsembleSpec]
    default: list[Term]
    false_alarm_rate: float = Field(gt=0, lt=1)
    calibration: dict[str, list[float]] = {}  # each score of the calibration items
    references: list[str] = []  # the names of the normal items kept for comparison
    suspects: list[str] = []  # the names of the most unusual normal items
    weights_sha256: str = ""
