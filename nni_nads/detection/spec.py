"""The JSON half of a stored detector. It alone, with the weights, decides every score."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ..extractors.colour import COLOUR
from ..extractors.extraction import InputSpec, Wanted
from ..extractors.frame import FRAME
from ..scores import StoredScore
from .background import Background

FORMAT = 4
FLOW = "flow"  # the density of a member that is a flow over whole items


class Recipe(BaseModel):
    """The way that a fit took, and why."""

    name: Literal["patches", "whole-items", "likelihood"]
    reason: str | None = None  # older detectors did not record it

    def __str__(self) -> str:
        return f"{self.name}, since {self.reason}" if self.reason else self.name

    @property
    def objective(self) -> str:
        return "likelihood" if self.name == "likelihood" else "defects"


class FlowSpec(BaseModel):
    space: str
    sizes: dict[str, Any]  # the space's keyword arguments
    architecture: dict[str, Any]
    smoothing: float = 0.0  # see `FlowDensity`


class MemberSpec(BaseModel, frozen=True):
    """One architecture."""

    scale: int = 0  # see `Tiling`
    extractor: str
    context: Literal["alone", "neighbours", "position", "template", "whole-image", "flat"] = "alone"
    density: str
    pooling: Literal["peak", "area", "contrast", "mean", "log"] = "peak"
    weight: float = Field(default=1.0, gt=0)  # in the score
    flow: FlowSpec | None = None  # the density itself, or one over its residuals

    @property
    def sight(self) -> tuple[int, bool]:
        """Members that share it find the same places odd. Colour and a backbone do not."""
        return self.scale, self.extractor == COLOUR

    def __str__(self) -> str:
        if not self.scale:
            return f"{self.extractor}, {self.density}"
        text = f"{self.extractor} at {self.scale}, {self.context}, {self.density}, {self.pooling}"
        return text + ", with a flow" * (self.flow is not None)


def label_of(field: str, member: int) -> str:
    """Of that choice, in a distribution over whole detectors."""
    return f"{field}-{member}"


def wanted_by(members: Iterable[MemberSpec]) -> Wanted:
    pairs = sorted({(member.scale, member.extractor) for member in members})
    return {scale: [name for its, name in pairs if its == scale] for scale, _ in pairs}


class HeatSpec(BaseModel):
    """How the members' mean map of a tiled photo becomes its heat."""

    size: tuple[int, int]
    surround: float  # the deviation, in positions, of the wide mean; 0 for none
    cap: float  # the deviations up to which a position counts in that mean


class EnsembleSpec(BaseModel):
    members: list[MemberSpec] = Field(min_length=1)
    weights: list[float]
    distribution: dict[str, Any]  # that the members were drawn from
    hottest: int = Field(default=1, ge=1)  # how many positions a peak averages
    heat: HeatSpec | None = None
    background: Background | None = None  # where the heat is dimmed
    scores: dict[str, StoredScore]

    @property
    def flows(self) -> list[FlowSpec]:
        """Of an ensemble of flows over whole items; empty for any other."""
        return [own.flow for own in self.members if own.flow and own.density == FLOW]


class Trade(BaseModel):
    """Of a member together with all cheaper ones."""

    added: str
    milliseconds: float  # for one photo's maps, where the detector was fitted
    auroc: float  # on the anomalies that judged the search


class InspectionSpec(BaseModel):
    smallest_defect: float  # about the smallest that it sees, in pixels of a typical photo
    trades: list[Trade] = []


class Estimate(BaseModel):
    """Why the false-alarm rate is an estimate and no guarantee."""

    items: int
    note: str


class Recall(BaseModel):
    asked: float
    defects: int  # different ones, that the threshold was set by
    low: float  # the range to expect
    high: float


class Term(BaseModel):
    """One part of a joined score, which is the largest of its parts."""

    ensemble: str
    score: str
    offset: float = 0.0  # deviations that are taken off it


class Update(BaseModel):
    date: str
    normal: int  # how many new good items it took in
    defects: int


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class DetectorSpec(BaseModel):
    format: int = FORMAT
    version: str | None  # of the nni-nads that fitted it
    fitted: str | None  # when, in ISO 8601
    settings: dict[str, Any]  # as the user gave them, for the record
    recipe: Recipe
    input: InputSpec
    ensembles: dict[str, EnsembleSpec] = Field(min_length=1)
    inspection: InspectionSpec | None = None  # of tiled photos
    default: list[Term]
    false_alarm_rate: float = Field(gt=0, lt=1)
    recall: Recall | None = None  # where that set the rate
    calibration: dict[str, list[float]]  # each raw score of the calibration items
    float32_calibration: dict[str, list[float]] | None = None  # the same, if those are rounded
    figures: dict[str, list[float]] = {}  # of their heat, their frames and their "distance"
    calibration_groups: list[int] = []  # of near duplicates; else each is its own
    calibration_kinds: list[int] = []  # else all are of one
    left_out: int = 0  # suspects, which may yet have been good
    cross_fitted: bool = False  # whether they also trained, and were scored as if they had not
    overlaps: bool = False  # whether they show pieces of the photos that trained
    lowest_rate: float | None = None  # if that is lower than they can show
    accepted_figures: dict[str, list[float]] = {}  # of the items that updates have added
    anomalies: dict[str, list[tuple[float, int]]] = {}  # raw scores and kinds: "synthetic", "known"
    calibrated: str | None = None  # when, if that was after fitting
    calibration_keys: list[int] = []  # of those items
    seen: list[int] = []  # the keys of the items that it learned from
    updates: list[Update] = []
    estimate: Estimate | None = None
    neighbour_distances: list[float] = []  # see `Gallery`; an update needs them where it is absent

    @property
    def members(self) -> list[MemberSpec]:
        return [member for own in self.ensembles.values() for member in own.members]

    @property
    def wanted(self) -> Wanted:
        wanted, first = dict(wanted_by(self.members)), self.members[0].scale
        return (
            wanted | {first: [*wanted[first], FRAME]} if FRAME in self.input.extractors else wanted
        )

    def portable(self) -> "DetectorSpec":
        """With float32 for bfloat16, which not every machine has."""
        if self.input.precision != "bfloat16":
            return self
        changes = {
            "input": self.input.model_copy(update={"precision": "float32"}),
            "calibration": self.float32_calibration or self.calibration,
            "float32_calibration": None,
        }
        return self.model_copy(update=changes)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if unknown := {member.extractor for member in self.members} - self.input.extractors.keys():
            raise ValueError(f"a member needs {unknown.pop()}, which is not among the extractors")
        for term in self.default:
            own = self.ensembles.get(term.ensemble)
            if own is None or term.score not in own.scores:
                raise ValueError(f"the default score needs {term.score} on {term.ensemble}")
        return self
