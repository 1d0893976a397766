"""The run folder: where each file lives, which stages are done, and who may write. No torch."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import NadsError
from ..files import locked, read_json, read_versioned, write_json
from ..migrations import records
from ..presets import VARIES
from ..settings import Settings

FORMAT = 3
SEARCH, ASSEMBLE = "search", "assemble"

# These say where things are, what to evaluate on or how to compute; the detector is the same.
# The objective is compared with the plan's, since "auto" may stand for either.
_MAY_CHANGE = {"data", "defects", "region", "out", "inliers", "outliers", "recompute", "objective"}


def member_stage(index: int) -> str:
    return f"member-{index}"


class Run:
    def __init__(self, settings: Settings, defects: object = None) -> None:
        """`defects` stands in for that setting, where the photos are in memory."""
        if settings.out is None:
            raise NadsError("Name the run folder with the setting `out`.")
        self.settings = settings
        self.defects = settings.defects if defects is None else defects
        self.folder = Path(settings.out)
        self.plan_file = self.folder / "plan.json"
        self.metrics_file = self.folder / "metrics.json"
        self.scores_file = self.folder / "scores.safetensors"  # of the items evaluated on
        self.cache = self.folder / "cache"
        self.detector = self.folder / "detector"
        self.tensorboard = self.folder / "tensorboard"

    @classmethod
    def open(cls, folder: Path | str) -> "Run":
        """A run as it was last started, wherever its folder has moved since."""
        path = Path(folder) / "run.json"
        if not path.is_file():
            raise NadsError(f"{folder} is not a run folder.")
        return cls(
            Settings.parse(
                records.settings(read_versioned(path, FORMAT)["settings"]) | {"out": folder}
            )
        )

    @property
    def members(self) -> list[str]:
        return [member_stage(i) for i in range(self.settings.members)]

    @property
    def stages(self) -> list[str]:
        return [SEARCH, *self.members, ASSEMBLE]

    def result(self, stage: str, name: str) -> Path:
        """Written last of a stage's files for that ensemble."""
        return self.folder / stage / f"{name}.json"

    def weights(self, stage: str, name: str) -> Path:
        return self.folder / stage / f"{name}.safetensors"

    def architecture(self, name: str) -> Path:
        """The likeliest of that ensemble's search, as NNI's `model_context` takes it."""
        return self.folder / SEARCH / f"{name}-architecture.json"

    def checkpoint(self, stage: str, name: str) -> Path:
        return self.folder / stage / f"{name}.ckpt"

    def summary(self, stage: str) -> Path:
        """Written when the whole stage is done."""
        return self.metrics_file if stage == ASSEMBLE else self.folder / stage / "done.json"

    def failure(self, stage: str) -> Path:
        return self.folder / stage / "error.txt"

    def is_done(self, stage: str) -> bool:
        return self.summary(stage).exists()

    def is_measured(self) -> bool:
        """Whether the metrics are there, and on the sets that are asked for now."""
        if not self.is_done(ASSEMBLE):
            return False
        metrics, asked = read_json(self.metrics_file), self.settings
        return metrics["inliers"] == asked.inliers and (
            not asked.inliers or tuple(metrics["outliers"]) == asked.outliers
        )

    def seed(self, *purpose: object) -> int:
        """A seed for one purpose, the same in whichever process or order it is asked for."""
        return int(
            hashlib.sha256(repr((self.settings.seed, purpose)).encode()).hexdigest()[:12], 16
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for one command, having checked that it is this run's."""
        record = self.folder / "run.json"
        foreign = [] if record.exists() else list(self.folder.glob("[!.]*"))
        if foreign:
            raise NadsError(
                f"{self.folder} is not a run folder and not empty (it holds {foreign[0].name}). "
                "Choose another `out`."
            )
        with locked(self.folder, "run"):
            if self.plan_file.exists():
                self._check_unchanged(Run.open(self.folder).settings)
            write_json(record, {"format": FORMAT, "settings": self.settings.given()})
            yield

    def _check_unchanged(self, before: Settings) -> None:
        old, new = before.given(), self.settings.given()
        for key in sorted((old.keys() | new.keys()) - _MAY_CHANGE):
            if getattr(before, key) != getattr(self.settings, key) or (
                key in VARIES and (key in old) != (key in new)
            ):
                raise NadsError(
                    f"The run in {self.folder} was started with {key}={old.get(key, 'unset')}, "
                    f"not {new.get(key, 'unset')}. Repeat its settings, or choose another `out`."
                )
