"""The run folder: where each file lives, which stages are done, and who may write. No torch."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..common.files import locked, read_json, read_versioned, write_json
from ..errors import NadsError
from ..migrations import records
from ..settings import Settings
from .presets import VARIES

FORMAT = 4
SEARCH, ASSEMBLE = "search", "assemble"
SHARED = "shared"  # the steps that members take together, which follow the search in its stage

Result = dict[str, Any]  # of a stage, for one ensemble

# These say where things are, what to evaluate on or how to compute; the detector is the same.
# The objective is compared with the plan's, since "auto" may stand for either.
_MAY_CHANGE = {"data", "defects", "region", "out", "inliers", "outliers", "recompute", "objective"}


def member_stage(index: int) -> str:
    return f"member-{index}"


class Run:
    """The settings of a fit, and the folder that holds its work."""

    def __init__(self, settings: Settings, defects: object = None) -> None:
        """Pass `defects` where the known defects are in memory, and so cannot be a setting."""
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
        """Return the run as it was last started, wherever its folder has moved since."""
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
        """The stages that each train one flow. A plan with no flows has none."""
        has_flows = not self.plan_file.exists() or read_json(self.plan_file).get("flows", True)
        return [member_stage(i) for i in range(self.settings.members)] if has_flows else []

    def result(self, stage: str, name: str) -> Path:
        """Return the file that a stage writes last for that ensemble."""
        return self.folder / stage / f"{name}.json"

    def weights(self, stage: str, name: str) -> Path:
        return self.folder / stage / f"{name}.safetensors"

    def architecture(self, name: str) -> Path:
        """Return the file of the likeliest architecture, as NNI's `model_context` takes it."""
        return self.folder / SEARCH / f"{name}-architecture.json"

    def checkpoint(self, stage: str, name: str) -> Path:
        return self.folder / stage / f"{name}.ckpt"

    def summary(self, stage: str) -> Path:
        """Return the file that is written when the whole stage is done."""
        return self.metrics_file if stage == ASSEMBLE else self.folder / stage / "done.json"

    def failure(self, stage: str) -> Path:
        return self.folder / stage / "error.txt"

    def is_done(self, stage: str) -> bool:
        return self.summary(stage).exists()

    def complete(self, stage: str, work: Mapping[str, Callable[[], Result]]) -> dict[str, float]:
        """Do the `work` for each ensemble that lacks its result. Return the first one's figures."""
        # It waits, since a trial on a host that was cut off may still hold the lock.
        with locked(self.folder, stage, wait=True):
            for name, result_of in work.items():
                if not self.result(stage, name).exists():
                    write_json(self.result(stage, name), result_of())
                self.checkpoint(stage, name).unlink(missing_ok=True)
            if not self.is_done(stage):
                first = read_json(self.result(stage, next(iter(work)))) if work else {}
                figures = {key: value for key, value in first.items() if isinstance(value, float)}
                write_json(self.summary(stage), figures)
            return read_json(self.summary(stage))

    def check_disk(self, needed: int) -> None:
        """Refuse, before the work, a cache of more bytes than are free."""
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise NadsError(
                f"The run needs about {needed / 1e6:,.0f} MB, and {self.folder} has "
                f"{free / 1e6:,.0f} MB free. Make room, or lower max_items."
            )

    def is_measured(self) -> bool:
        """Tell whether metrics.json exists, and covers the test sets that are asked for now."""
        if not self.is_done(ASSEMBLE):
            return False
        metrics, asked = read_json(self.metrics_file), self.settings
        return metrics["inliers"] == asked.inliers and (
            not asked.inliers or tuple(metrics["outliers"]) == asked.outliers
        )

    def seed(self, *purpose: object) -> int:
        """Return a seed for one purpose, the same in whichever process or order it is asked for."""
        return int(
            hashlib.sha256(repr((self.settings.seed, purpose)).encode()).hexdigest()[:12], 16
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for one command, and refuse it if it holds another run."""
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
