"""The JSON half of a stored detector. It alone, with the weights, decides every score."""

from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from ..scores import StoredScore
from ..views.observer import InputSpec

FORMAT = 2


class EnsembleSpec(BaseModel):
    space: str
    sizes: dict[str, Any]  # the space's keyword arguments
    architectures: list[dict[str, Any]]
    weights: list[float]
    distribution: dict[str, Any]
    smoothing: float  # the share of a position's surprise that is the mean of the 3x3 around it
    scores: dict[str, StoredScore]


class Term(BaseModel):
    """One part of a joined score, which is the largest of its parts."""

    view: str
    score: str


class DetectorSpec(BaseModel):
    format: int = FORMAT
    version: str | None  # of the nni-nads that fitted it; format 1 recorded neither this
    fitted: str | None  # nor the time, in ISO 8601
    settings: dict[str, Any]  # as the user gave them, for the record
    input: InputSpec
    ensembles: dict[str, EnsembleSpec]  # by view
    default: list[Term]
    false_alarm_rate: float = Field(gt=0, lt=1)
    calibration: dict[str, list[float]]  # each score of the calibration items
    references: list[str]  # the names of the normal items kept for comparison
    suspects: list[str]  # the names of the most unusual normal items

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.ensembles.keys() != self.input.views.keys():
            raise ValueError("its views and its ensembles differ")
        for term in self.default:
            if (
                term.view not in self.ensembles
                or term.score not in self.ensembles[term.view].scores
            ):
                raise ValueError(f"the default score needs {term.score} on {term.view}")
        return self
