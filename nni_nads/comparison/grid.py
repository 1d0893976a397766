"""The settings of a comparison, and its run folders. The tuner imports this, so it avoids torch."""

import difflib
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError, field_validator

from ..common.files import locked, read_versioned, write_json
from ..data.names import parse, resolve
from ..errors import NadsError
from ..run.folder import Run
from ..settings import Settings
from .methods import FOR_DEFECTS, FOR_LIKELIHOOD, METHODS, Method

FORMAT = 1
_RECORD = "comparison.json"
_COMMON = {"data", "inliers", "outliers", "out", "seed"}  # no variant may change these

# The settings that apply only to memory banks.
_BANK_KEYS = {"defects", "smallest_defect", "latency", "extractors", "densities", "recall"}

FolderName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*$")]


class Entry(NamedTuple):
    """One run of a comparison: a method and a seed."""

    method: str
    seed: int

    def __str__(self) -> str:
        return f"{self.method}/seed-{self.seed}"


class Comparison(BaseModel):
    """A grid of methods and seeds, each pair of which is an ordinary run.

    `settings` hold for every method. `variants` change some for one method, or define a new one.
    """

    settings: dict[str, Any]
    methods: list[str] = []
    seeds: Annotated[int, Field(ge=1, le=100)] = 3
    variants: dict[FolderName, dict[str, Any]] = {}
    auxiliary: str | None = None
    # Whether `fixed`, the memory banks, is compared with the flows that each other method searches.
    is_for_defects: bool = False

    @field_validator("methods", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @classmethod
    def parse(cls, values: Mapping[str, Any], base: Path) -> "Comparison":
        """Validate a user's keys, with relative paths taken from `base`."""
        our_keys = cls.model_fields.keys() - {"settings", "is_for_defects"}
        for key in values.keys() - our_keys - Settings.model_fields.keys():
            if nearest := difflib.get_close_matches(str(key), our_keys, n=1, cutoff=0.8):
                raise NadsError(f"Unknown setting {key!r}. Did you mean {nearest[0]!r}?")
        ours = {k: v for k, v in values.items() if k in our_keys and v is not None}
        settings = Settings.parse({k: v for k, v in values.items() if k not in our_keys})
        try:
            self = cls(settings=settings.anchored(base).given(), **ours)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            raise NadsError(f"Bad setting {key}={ours[key]!r}: {problem['msg']}.") from None
        searches, self.is_for_defects = FOR_DEFECTS, _is_for_defects(settings, self.methods)
        if not self.is_for_defects:
            searches, self.settings = FOR_LIKELIHOOD, {"features": "none"} | self.settings
        self.methods = list(dict.fromkeys(self.methods or [*searches, *self.variants]))
        self.variants = {
            name: Settings.parse(changes).anchored(base).given()
            for name, changes in self.variants.items()
        }
        self.auxiliary = self.auxiliary and resolve(self.auxiliary, base)
        self._check_methods()
        self._check_data()
        return self

    @classmethod
    def open(cls, folder: Path) -> "Comparison":
        return cls.model_validate(read_versioned(folder / _RECORD, FORMAT))

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _RECORD).is_file()

    @property
    def first(self) -> Entry:
        """The first seed of the method that all others are compared with."""
        return Entry(self.methods[0], self.settings.get("seed", 0))

    @property
    def folder(self) -> Path:
        return Path(self.settings["out"])

    @property
    def entries(self) -> list[Entry]:
        """All entries, seed by seed so that an unfinished comparison is fair, and parents first."""
        first = self.first.seed
        methods = sorted(self.methods, key=lambda name: self.method(name).parent is not None)
        return [Entry(m, seed) for seed in range(first, first + self.seeds) for m in methods]

    def method(self, name: str) -> Method:
        return METHODS.get(name, Method({}))

    def parent(self, entry: Entry) -> Entry | None:
        """Return the entry whose trained stages this one reuses, if the comparison has it."""
        name = self.method(entry.method).parent
        return Entry(name, entry.seed) if name is not None and name in self.methods else None

    def run(self, entry: Entry) -> Run:
        place = {"seed": entry.seed, "out": self.folder / str(entry)}
        return Run(Settings.parse(self._settings_of(entry.method) | place))

    def is_done(self, entry: Entry) -> bool:
        return self.run(entry).is_measured()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the comparison's folder, and refuse settings that differ from those of its runs."""
        record = self.folder / _RECORD
        if not record.exists():
            if any(self.folder.glob("[!.]*")):
                raise NadsError(f"{self.folder} is not empty, and holds no comparison.")
            write_json(record, {"format": FORMAT, **self.model_dump()})
        with locked(self.folder, "comparison"):
            self._check_unchanged(Comparison.open(self.folder))
            write_json(record, {"format": FORMAT, **self.model_dump()})
            yield

    def _settings_of(self, name: str) -> dict[str, Any]:
        method = self.method(name)
        inherited = self._settings_of(method.parent) if method.parent else self.settings
        if self.is_for_defects and "strategy" in method.settings and name != "fixed":
            inherited = {k: v for k, v in inherited.items() if k not in _BANK_KEYS}
            inherited["objective"] = "likelihood"
        return {**inherited, **method.settings, **self.variants.get(name, {})}

    def _check_methods(self) -> None:
        if "strategy" in self.settings:
            raise NadsError("A comparison takes `methods`, not `strategy`.")
        known = METHODS | self.variants
        for name in self.methods:
            if name not in known:
                raise NadsError(f"Unknown method {name!r}. There are: {', '.join(known)}.")
        for name, changes in self.variants.items():
            if parent := self.method(name).parent:
                raise NadsError(f"{name} takes its settings from {parent}. Change those instead.")
            if common := sorted(changes.keys() & _COMMON):
                raise NadsError(f"The variant {name} sets {common[0]}, which all methods share.")
        classifiers = [name for name in self.methods if self.method(name).is_classifier]
        if classifiers and not self.settings.get("outliers"):
            raise NadsError(f"{classifiers[0]} needs the settings `inliers` and `outliers`.")
        if classifiers and importlib.util.find_spec("pytorch_ood") is None:
            raise NadsError(f'{classifiers[0]} needs: pip install "nni-nads[baselines]"')

    def _check_data(self) -> None:
        for key in ("data", "out"):
            if not self.settings.get(key):
                raise NadsError(f"A comparison needs the setting `{key}`.")
        outliers = self.settings.get("outliers", ())
        if not outliers and not _has_test_set(self.settings["data"]):
            raise NadsError(
                "A comparison needs the setting `outliers`, or data in the layout of MVTec or VisA "
                "with good and defective photos to test on."
            )
        if self.auxiliary and _origin(self.auxiliary) in map(_origin, outliers):
            raise NadsError(
                f"The auxiliary set {self.auxiliary} comes from the same data as the test "
                "outliers, which would flatter the baselines. Name another."
            )

    def _check_unchanged(self, before: "Comparison") -> None:
        self.is_for_defects = before.is_for_defects  # so that its methods keep their meaning
        users = [name for name in ("odin", "outlier-exposure") if (self.folder / name).exists()]
        if users and before.auxiliary != self.auxiliary:
            raise NadsError(
                f"{users[0]} in {self.folder} was started with auxiliary={before.auxiliary}. "
                "Repeat that, or choose another `out`."
            )
        for run in map(self.run, self.entries):
            if run.plan_file.exists():
                with run.claimed():  # refuses changed settings
                    pass


def _is_for_defects(settings: Settings, methods: list[str]) -> bool:
    """Tell whether photos are inspected. Data with no `outliers` must be an inspection set."""
    is_asked = settings.objective == "defects" or settings.defects or settings.smallest_defect
    return bool(is_asked) or "fixed" in methods or not settings.outliers


def _has_test_set(data: str) -> bool:
    from ..data.layouts import recognised  # imports torch

    layout = recognised(data)
    return layout is not None and layout.known is not None


def _origin(text: str) -> Path | str:
    """Return the set's name or the path in a DATA argument, without its split and classes."""
    place = parse(text, Path.cwd()).place
    return place.resolve() if isinstance(place, Path) else place.name
