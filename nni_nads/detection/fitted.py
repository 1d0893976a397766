"""A fitted detector: what `Detector`, the command line and the reports all run."""

import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..common import hardware
from ..common.progress import Watcher, unwatched
from ..data.batches import read_batches
from ..data.source import Source
from ..errors import NadsError
from ..extractors.extraction import Extraction, InputSpec
from ..flow.quantisation import quantise
from ..inspection.drift import DriftCount
from ..inspection.reading import Batch, PhotoExtraction, PhotoInput
from . import storage
from .gallery import Gallery
from .scored import Scored, score_batches
from .scorer import Scorer
from .spec import DetectorSpec
from .thresholds import Thresholds

log = logging.getLogger(__name__)


class Explanation(NamedTuple):
    """What `Detector.explain` returns: where each item is unusual, and which items it resembles."""

    heat: np.ndarray | None  # (items, height, width), in deviations above normal items
    nearest: list[list[str]]  # the names of each item's nearest normal items


@dataclass
class FittedDetector:
    """Reads items, scores them and compares the scores with its thresholds."""

    spec: DetectorSpec
    extraction: Extraction
    scorer: Scorer
    gallery: Gallery | None  # a detector that was handed on has none
    # The JSON that each folder held when it was last read or written, to notice another's change.
    seen_on_disk: dict[Path, bytes] = field(default_factory=dict)
    _thresholds: Thresholds | None = None

    def __post_init__(self) -> None:
        for flows in self.scorer.flows.values():
            flows.is_bfloat16 = hardware.uses_bfloat16(self.spec.input.precision)

    @classmethod
    @hardware.full_float32()
    def load(cls, path: Path | str) -> "FittedDetector":
        folder = storage.locate(path)
        on_disk = {folder.resolve(): storage.revision(folder)}
        spec, tensors, gallery = storage.load(folder)
        try:
            scorer = Scorer.restore(spec, tensors).to(hardware.device())
        except (KeyError, RuntimeError, TypeError) as error:
            raise NadsError(f"{folder} is damaged: its JSON and weights do not match.") from error
        return cls(spec, extraction_of(spec.input), scorer, gallery, on_disk)

    def save(self, path: Path, with_backbone: bool = False, with_gallery: bool = False) -> None:
        """Save a copy to hand on, with no picture, name or path of the data unless `with_gallery`.

        Saved where it was loaded from, only its calibration changes.
        """
        is_run = (path / "run.json").is_file() or (path / "detector" / storage.SPEC_FILE).is_file()
        folder = storage.locate(path) if is_run else path  # where `load` will look
        is_copy = not (is_run or with_gallery)
        with storage.lock(folder):
            if is_copy and folder.resolve() not in self.seen_on_disk:
                storage.check_nothing_private(folder)
            detector = self.anonymous() if is_copy and not storage.holds_private(folder) else self
            detector.write(
                folder, path / storage.GALLERY_FILE if with_gallery else None, with_backbone
            )

    def save_in_run(self, run: Path) -> None:
        """Save the first detector of a run that the caller has locked, and its gallery."""
        with storage.lock(folder := run / "detector"):
            (folder / storage.WEIGHTS_FILE).unlink(missing_ok=True)  # of an attempt that was killed
            self.write(folder, run / storage.GALLERY_FILE)

    def write(
        self,
        folder: Path,
        gallery_file: Path | None = None,
        with_backbone: bool = False,
    ) -> Path | None:
        """Write the files under the caller's lock. Return any old calibration's copy."""
        present = storage.revision(folder)
        if present and self.seen_on_disk.get(folder.resolve(), present) != present:
            raise NadsError(
                f"The detector in {folder} has changed since this one was loaded, and saving would "
                "undo that. Load it again, or save elsewhere."
            )
        stored = storage.Stored(self.spec, self.scorer.state_dict(), self.gallery)
        kept = storage.save(folder, stored, gallery_file, with_backbone)
        self.seen_on_disk[folder.resolve()] = storage.revision(folder)
        return kept

    def anonymous(self) -> "FittedDetector":
        """Return a copy from which no item or path of the user's can be read."""
        scorer = self.scorer
        if scorer.accepted is not None and not scorer.accepted.blur.all():  # from formats up to 4
            scorer = copy.deepcopy(scorer)
            scorer.accepted = self.scorer.accepted and self.scorer.accepted.blurred()
        return replace(self, spec=_without_backbone_path(self.spec), scorer=scorer)

    def portable(self) -> "FittedDetector":
        """Return a copy for an export, which computes in float32 where this one has bfloat16."""
        spec = self.spec.model_copy(deep=True)
        if spec.input.precision == "bfloat16":
            spec.input.precision = "float32"
        scorer = copy.deepcopy(self.anonymous().scorer)
        return FittedDetector(spec, extraction_of(spec.input), scorer, None)

    def batches(self, source: Source, size: int | None = None) -> Iterator[Batch]:
        """Read the items and extract their features, in batches of at most `size` if given."""
        spec, wanted = self.spec.input, self.spec.wanted
        size = size or spec.batch_size
        if isinstance(self.extraction, PhotoExtraction):
            yield from self.extraction.batches(source, wanted, size)
            return
        for indices, items, errors in read_batches(source.as_read(spec.reading), spec.shape, size):
            yield Batch.of_items(
                indices, self.extraction(items.to(hardware.device()), wanted[0]), errors
            )

    def score_batches(
        self, batches: Iterable[Batch], count: int, watch: Watcher, task: str, **keep: bool
    ) -> Scored:
        region = self.spec.input.reading.region
        thresholds = self.thresholds if self.spec.calibration else None
        return score_batches(self.scorer, batches, count, region, thresholds, watch, task, **keep)

    def score(
        self, source: Source, watch: Watcher = unwatched, task: str = "score", **keep: bool
    ) -> Scored:
        scored = self.score_batches(self.batches(source), len(source), watch, task, **keep)
        for index, cause in scored.errors.items():
            log.warning(f"Cannot read {source.names[index]}: {cause}")
        return scored

    def as_shown(self, source: Source) -> Source:
        """Return the items as the detector reads them, but with what lies outside its region."""
        return source.as_read(self.spec.input.reading.model_copy(update={"region": None}))

    @property
    def thresholds(self) -> Thresholds:
        if self._thresholds is None or self._thresholds.spec is not self.spec:
            self._thresholds = Thresholds(self.spec)
        return self._thresholds

    def calibration(self, score: str = "default") -> np.ndarray:
        return self.thresholds.reference(score)

    def p_values(self, scores: np.ndarray, score: str = "default") -> np.ndarray:
        return self.thresholds.p_values(torch.tensor(scores, dtype=torch.float64), score).numpy()

    def threshold(self, score: str = "default", rate: float | None = None) -> float:
        return self.thresholds.threshold(score, rate)

    @property
    def has_heat(self) -> bool:
        return "local" in self.spec.calibration

    def heat_threshold(self, rate: float | None = None) -> float:
        return self.thresholds.heat_threshold(rate)

    def drift_count(self) -> DriftCount:
        return DriftCount(self.spec.false_alarm_rate, bool(self.spec.figures.get("background")))

    def explain(self, source: Source, neighbours: int = 3) -> Explanation:
        scored = self.score(source, heat=True, embeddings=True)
        for index, cause in scored.errors.items():
            raise NadsError(f"Cannot read {source.names[index]}: {cause}")
        heat = None
        if scored.heat:
            grids = torch.stack(list(scored.heat))[:, None]
            heat = F.interpolate(grids, self.spec.input.shape[1:], mode="bilinear")[:, 0].numpy()
        if self.gallery is None:
            return Explanation(heat, [[] for _ in range(len(source))])
        indices = torch.cat(
            [self.gallery.nearest(e, neighbours) for e in scored.embeddings.split(256)]
        )
        names = [[self.gallery.references[i] for i in row] for row in indices.tolist()]
        return Explanation(heat, names)

    @hardware.full_float32()
    def sample(self, count: int, temperature: float = 0.7, seed: int = 0) -> Tensor:
        """Draw uint8 images of shape (count, C, H, W), from each member in turn."""
        if "pixels" not in self.scorer.flows:
            raise NadsError(
                "This detector models no pixels, so it cannot draw images. "
                "Fit one with --features none, or with +pixels after the backbone's name."
            )
        members = self.scorer.flows["pixels"].members
        generator = torch.Generator().manual_seed(seed)
        shares = zip(members, torch.arange(count).chunk(len(members)), strict=False)
        return quantise(
            torch.cat([m.sample(len(s), temperature, generator) for m, s in shares])
        ).cpu()


def extraction_of(spec: InputSpec) -> Extraction:
    return PhotoExtraction(spec) if isinstance(spec, PhotoInput) else Extraction(spec)


def _without_backbone_path(spec: DetectorSpec) -> DetectorSpec:
    """Replace a backbone's local path with its name, and mark its folder to be copied along."""
    backbone = spec.input.backbone
    if backbone is None or not (path := Path(backbone.name)).is_absolute():
        return spec
    packed = {"name": path.name, "packed": backbone.folder()}
    changes = {
        "input": spec.input.model_copy(update={"backbone": backbone.model_copy(update=packed)}),
        "settings": spec.settings | {"features": Path(spec.settings.get("features", path)).name},
    }
    return spec.model_copy(update=changes)
