"""The JSON half of a stored detector. It alone, with the weights, decides every score."""

from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from typing import Annotated, Any, Self

from pydantic import BaseModel, Discriminator, Field, Tag, model_validator

from ..extractors.extraction import InputSpec
from ..extractors.frame import FRAME
from ..inspection.ensemble import PatchEnsembleSpec
from ..inspection.frames import FrameLimits
from ..inspection.masks import MaskLevels
from ..inspection.member import wanted_by
from ..inspection.reading import PhotoInput, Wanted
from ..inspection.tiling import Tiling
from ..method.ensemble import FlowEnsembleSpec
from ..run.folder import Run
from ..run.plan import Plan, Recipe
from .conformal import Smoothing

FORMAT = 7
PHOTO, WHOLE = "photo", "whole"  # the names of the ensembles of memory banks


def _input_kind(value: Any) -> str:
    has_tiling = "tiling" in (value if isinstance(value, dict) else vars(value))
    return "photos" if has_tiling else "items"


AnyInput = Annotated[
    Annotated[PhotoInput, Tag("photos")] | Annotated[InputSpec, Tag("items")],
    Discriminator(_input_kind),
]
AnyEnsemble = Annotated[FlowEnsembleSpec | PatchEnsembleSpec, Discriminator("kind")]


class InspectionSpec(BaseModel):
    smallest_defect: float  # about the smallest that it sees, in pixels of a typical photo


class Estimate(BaseModel):
    """Why the false-alarm rate is an estimate and no guarantee."""

    items: int
    note: str


class Recall(BaseModel):
    """The recall that a threshold was set for, and the range to expect of it."""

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
    """The record of one `nads update`."""

    date: str
    normal: int  # how many new good items it took in
    defects: int


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class DetectorSpec(BaseModel):
    """All that `detector.json` holds: how to read and score an item, and the calibration."""

    format: int = FORMAT
    version: str | None  # of the nni-nads that fitted it
    fitted: str | None  # when, in ISO 8601
    settings: dict[str, Any]  # as the user gave them, for the record
    recipe: Recipe

    # From an item to its raw scores
    input: AnyInput
    ensembles: dict[str, AnyEnsemble] = Field(min_length=1)  # flows by their extractor, then banks
    default: list[Term]
    inspection: InspectionSpec | None = None  # of photos

    # From a raw score to a verdict
    false_alarm_rate: float = Field(gt=0, lt=1)
    recall: Recall | None = None  # where that set the rate
    lowest_rate: float | None = None  # if that is lower than the calibration items can show
    estimate: Estimate | None = None
    smoothing: Smoothing = Smoothing()
    frame_limits: FrameLimits = FrameLimits()
    mask_levels: MaskLevels = MaskLevels()

    # The calibration items
    calibration: dict[str, list[float]] = {}  # their raw scores, by name
    figures: dict[str, list[float]] = {}  # of their heat, their frames and their "distance"
    calibration_groups: list[int] = []  # of near duplicates; if empty, each is a group of one
    calibration_kinds: list[int] = []  # if empty, all are of one kind
    calibration_keys: list[int] = []
    calibrated: str | None = None  # when, if that was after fitting
    left_out: int = 0  # suspects, which may yet have been good
    cross_fitted: bool = False  # whether they also trained, and were scored as if they had not
    overlaps: bool = False  # whether they show pieces of the photos that trained

    # What else it has met
    seen: list[int] = []  # the keys of the items that it learned from
    defect_keys: list[int] = []  # and of the known defects
    anomalies: dict[str, list[tuple[float, int]]] = {}  # raw scores and kinds: "synthetic", "known"
    updates: list[Update] = []
    accepted_figures: dict[str, list[float]] = {}  # of the items that updates have corrected
    # For `AcceptedItems`: quantiles of normal items' distances, and the scaling of their columns.
    neighbour_distances: list[float] = []
    neighbour_scaling: list[float] = [1.0]

    @classmethod
    def of_run(cls, run: Run, plan: Plan, **fields: Any) -> Self:
        """Return the spec of a run's new detector, which is yet to be calibrated."""
        return cls(
            version=version("nni-nads"),
            fitted=now(),
            settings={key: value for key, value in run.settings.given().items() if key != "out"},
            recipe=plan.recipe,
            false_alarm_rate=run.settings.false_alarm_rate,
            seen=plan.seen,
            defect_keys=plan.defect_keys,
            **fields,
        )

    @property
    def tiling(self) -> Tiling | None:
        """How photos of one product are cut into tiles. It is None for any other data."""
        return self.input.tiling if isinstance(self.input, PhotoInput) else None

    @property
    def flows(self) -> dict[str, FlowEnsembleSpec]:
        return {k: e for k, e in self.ensembles.items() if isinstance(e, FlowEnsembleSpec)}

    @property
    def patches(self) -> PatchEnsembleSpec | None:
        return next((e for e in self.ensembles.values() if isinstance(e, PatchEnsembleSpec)), None)

    @property
    def describing(self) -> tuple[int, str]:
        """The scale and the extractor whose embeddings are used to find similar items."""
        name, first = next(iter(self.ensembles.items()))
        if isinstance(first, FlowEnsembleSpec):
            return 0, name
        return first.members[0].scale, first.members[0].extractor

    @property
    def wanted(self) -> Wanted:
        """The extractors that scoring runs, at each scale."""
        wanted, scale = (
            dict(wanted_by(self.patches.members if self.patches else ())),
            self.describing[0],
        )
        frame = self.input.extractors.keys() & {FRAME}
        return wanted | {scale: list(dict.fromkeys([*self.flows, *wanted.get(scale, ()), *frame]))}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if unknown := set(chain(*self.wanted.values())) - self.input.extractors.keys():
            raise ValueError(f"a member needs {unknown.pop()}, which is not among the extractors")
        for term in self.default:
            ensemble = self.ensembles.get(term.ensemble)
            if ensemble is None or term.score not in ensemble.scores:
                raise ValueError(f"the default score needs {term.score} on {term.ensemble}")
        return self
