"""The JSON half of a stored detector. It alone, with the weights, decides every score."""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ..backbones.network import Layer
from ..scores import StoredScore
from ..views.observer import InputSpec
from ..views.optics import Optics

FORMAT = 3
PHOTO = "photo"  # what the inspection goes by, among the views
WHOLE = "whole"  # and the densities over whole small items


class EnsembleSpec(BaseModel):
    space: str
    sizes: dict[str, Any]  # the space's keyword arguments
    architectures: list[dict[str, Any]]
    weights: list[float]
    distribution: dict[str, Any]
    smoothing: float  # the share of a position's surprise that is the mean of the 3x3 around it
    scores: dict[str, StoredScore]


class FlowSpec(BaseModel):
    space: str
    sizes: dict[str, Any]
    architecture: dict[str, Any]


class MemberSpec(BaseModel, frozen=True):
    """Where and how one member of an inspection looks."""

    scale: int
    layer: str
    context: Literal["alone", "neighbours", "position", "whole-image"]
    base: str
    pooling: Literal["peak", "area", "mean"]
    flow: FlowSpec | None = None  # None where the base density alone finds defects as well

    def __str__(self) -> str:
        choices = f"{self.layer} at {self.scale}, {self.context}, {self.base}, {self.pooling}"
        return choices + ", with a flow" * (self.flow is not None)

    @property
    def sight(self) -> tuple[int, str]:
        return self.scale, self.layer


class WholeMember(BaseModel, frozen=True):
    """How one member describes a small image or a row, and its density over that."""

    scale: int  # the side, in cells, of an image's description; 1 for rows
    description: Literal["edges", "shades", "standard", "damped"]
    base: str

    def __str__(self) -> str:
        return f"{self.description}{f' at {self.scale}' * (self.scale > 1)}, {self.base}"

    @property
    def sight(self) -> tuple[int, str]:
        return self.scale, self.description


class WholeSpec(BaseModel):
    view: str  # whose examples it describes
    members: list[WholeMember] = Field(min_length=1)
    distribution: dict[str, Any]
    scores: dict[str, StoredScore]


class InspectionSpec(BaseModel):
    optics: Optics
    layers: dict[str, Layer]
    members: list[MemberSpec] = Field(min_length=1)
    hottest: int = Field(ge=1)  # how many positions a peak averages
    surround: float = 0.0  # the deviation, in positions, of the mean that faint heat sinks into
    faint: float = 0.0  # deviations from that mean
    glare: float | None = None  # makes it a soft maximum, of heat up to so many deviations
    heat_size: tuple[int, int]
    smallest_defect: float  # about the smallest that it sees, in pixels of a typical photo
    distribution: dict[str, Any]
    scores: dict[str, StoredScore]

    @model_validator(mode="after")
    def _layers_are_known(self) -> Self:
        if unknown := {member.layer for member in self.members} - self.layers.keys():
            raise ValueError(f"a member looks at {unknown.pop()}, which is not among its layers")
        return self

    @property
    def wanted(self) -> dict[int, list[str]]:
        """The layers that the members need at each scale."""
        scales = sorted({member.scale for member in self.members})
        return {s: sorted({m.layer for m in self.members if m.scale == s}) for s in scales}


class Estimate(BaseModel):
    """Why the false-alarm rate is an estimate and no guarantee."""

    items: int
    note: str


class Term(BaseModel):
    """One part of a joined score, which is the largest of its parts."""

    view: str
    score: str
    handicap: float = 0.0  # deviations that are taken off it


class Update(BaseModel):
    date: str
    normal: int  # how many new good items it took in
    defects: int


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class DetectorSpec(BaseModel):
    format: int = FORMAT
    version: str | None  # of the nni-nads that fitted it; format 1 recorded neither this
    fitted: str | None  # nor the time, in ISO 8601
    settings: dict[str, Any]  # as the user gave them, for the record
    input: InputSpec
    ensembles: dict[str, EnsembleSpec]  # by view
    inspection: InspectionSpec | None = None
    whole: WholeSpec | None = None
    default: list[Term]
    false_alarm_rate: float = Field(gt=0, lt=1)
    calibration: dict[str, list[float]]  # each score of the calibration items
    float32_calibration: dict[str, list[float]] | None = None  # the same, if those are in bfloat16
    heat_calibration: dict[str, list[float]] = {}  # their heat's "hottest" and "background"
    calibrated: str | None = None  # when, if that was after fitting
    calibration_keys: list[int] = []  # of those items
    seen: list[int] = []  # the keys of the items that it learned from
    updates: list[Update] = []
    estimate: Estimate | None = None
    neighbour_distances: list[float] = []  # see `Gallery`; an update needs them where it is absent
    references: list[str] = []  # the names of the gallery's normal items, kept for comparison
    suspects: list[str] = []  # the names of the most unusual normal items
    suspect_scores: list[float] = []

    def in_float32(self) -> "DetectorSpec":
        changes = {
            "input": self.input.model_copy(update={"precision": "float32"}),
            "calibration": self.float32_calibration or self.calibration,
            "float32_calibration": None,
        }
        return self.model_copy(update=changes)

    @property
    def parts(self) -> dict[str, EnsembleSpec | InspectionSpec | WholeSpec]:
        """Whatever has members, a distribution and scores, by the name of its view."""
        searched = {PHOTO: self.inspection, WHOLE: self.whole}
        return {**self.ensembles, **{name: part for name, part in searched.items() if part}}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.ensembles.keys() != self.input.views.keys():
            raise ValueError("its views and its ensembles differ")
        if self.whole and self.whole.view not in self.ensembles:
            raise ValueError(f"it has no view {self.whole.view}")
        for term in self.default:
            if term.view not in self.parts or term.score not in self.parts[term.view].scores:
                raise ValueError(f"the default score needs {term.score} on {term.view}")
        return self
