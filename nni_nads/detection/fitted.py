"""A fitted detector: what `Detector`, the command line and the reports all run."""

import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import hardware
from ..data.source import Source
from ..errors import NadsError
from ..extractors.extraction import Batch, Extraction
from ..flow.quantisation import quantise
from ..progress import Watcher, unwatched
from . import storage
from .gallery import Gallery
from .scorer import Scorer
from .scoring import Scored, score_batches
from .spec import DetectorSpec
from .thresholds import Thresholds

log = logging.getLogger(__name__)


class Explanation(NamedTuple):
    heat: np.ndarray | None  # (items, height, width), in deviations above normal items
    nearest: list[list[str]]  # the names of each item's nearest normal items
    nearest_indices: np.ndarray  # the same, as positions among the references


@dataclass
class FittedDetector:
    spec: DetectorSpec
    extraction: Extraction
    scorer: Scorer
    gallery: Gallery | None  # a detector that was handed on has none
    # The JSON that each folder held when it was last read or written, to notice another's change.
    seen_on_disk: dict[Path, bytes] = field(default_factory=dict)
    _thresholds: Thresholds | None = None

    def __post_init__(self) -> None:
        self.scorer.use_bfloat16(hardware.uses_bfloat16(self.spec.input.precision))

    @classmethod
    @hardware.full_float32()
    def load(cls, path: Path | str) -> "FittedDetector":
        folder = storage.locate(path)
        on_disk = {folder.resolve(): storage.revision(folder)}
        spec, tensors, gallery = storage.load(folder)
        if spec.input.precision != hardware.native_precision(spec.input.precision):
            spec = spec.portable()
        try:
            scorer = Scorer.restore(spec, tensors).to(hardware.device())
        except (KeyError, RuntimeError, TypeError) as error:
            raise NadsError(f"{folder} is damaged: its JSON and weights do not match.") from error
        return cls(spec, Extraction(spec.input), scorer, gallery, on_disk)

    def save(
        self,
        path: Path,
        with_backbone: bool = False,
        with_gallery: bool = False,
        may_recalibrate: bool = True,  # the same detector, if `path` holds it already
    ) -> None:
        """To be handed on: with no picture, name or path, unless `with_gallery`."""
        is_run = (path / "run.json").is_file() or (path / "detector" / storage.SPEC_FILE).is_file()
        folder = storage.locate(path) if is_run else path  # where `load` will look
        spec = self.spec if is_run or with_gallery else _without_backbone_path(self.spec)
        with storage.lock(folder):
            if storage.revision(folder) and not may_recalibrate:
                old = storage.load(folder).spec
                if (old.calibration, old.false_alarm_rate) != (
                    spec.calibration,
                    spec.false_alarm_rate,
                ):
                    raise NadsError(f"{folder} holds a detector already. Name a new folder.")
            gallery_file = path / storage.GALLERY_FILE if with_gallery else None
            self.write(folder, gallery_file, with_backbone, spec)

    def save_in_run(self, run: Path) -> None:
        """As the first detector of a folder that the caller holds. The gallery lies beside it."""
        with storage.lock(folder := run / "detector"):
            (folder / storage.WEIGHTS_FILE).unlink(missing_ok=True)  # of an attempt that was killed
            self.write(folder, run / storage.GALLERY_FILE)

    def write(
        self,
        folder: Path,
        gallery_file: Path | None = None,
        with_backbone: bool = False,
        spec: DetectorSpec | None = None,
    ) -> Path | None:
        """For whoever holds the folder's lock. Gives the copy of the calibration it replaces."""
        present = storage.revision(folder)
        if present and self.seen_on_disk.get(folder.resolve(), present) != present:
            raise NadsError(
                f"The detector in {folder} has changed since this one was loaded, and saving would "
                "undo that. Load it again, or save elsewhere."
            )
        spec = (spec or self.spec).model_copy(
            update={"neighbour_distances": self.neighbour_distances()}
        )
        stored = storage.Stored(spec, self.scorer.state_dict(), self.gallery)
        kept = storage.save(folder, stored, gallery_file, with_backbone)
        self.seen_on_disk[folder.resolve()] = storage.revision(folder)
        return kept

    def neighbour_distances(self) -> list[float]:
        if self.spec.neighbour_distances or self.gallery is None or self.spec.input.tiling:
            return self.spec.neighbour_distances
        return self.gallery.neighbour_distances()

    def portable(self) -> "FittedDetector":
        """A copy that computes as any machine can, with the calibration that belongs to that."""
        spec, scorer = self.spec.portable(), copy.deepcopy(self.scorer)
        return FittedDetector(spec, Extraction(spec.input), scorer, self.gallery)

    def batches(self, source: Source) -> Iterator[Batch]:
        return self.extraction.batches(source, self.spec.wanted)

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
        """As the detector reads it, but with what lies outside its region."""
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

    def explain(self, source: Source, neighbours: int = 3) -> Explanation:
        scored = self.score(source, heat=True, embeddings=True)
        for index, cause in scored.errors.items():
            raise NadsError(f"Cannot read {source.names[index]}: {cause}")
        heat = None
        if scored.heat:
            grids = torch.stack(list(scored.heat))[:, None]
            heat = F.interpolate(grids, self.spec.input.shape[1:], mode="bilinear")[:, 0].numpy()
        if self.gallery is None:
            return Explanation(
                heat, [[] for _ in range(len(source))], np.zeros((len(source), 0), int)
            )
        indices = torch.cat(
            [self.gallery.nearest(e, neighbours) for e in scored.embeddings.split(256)]
        )
        names = [[self.gallery.references[i] for i in row] for row in indices.tolist()]
        return Explanation(heat, names, indices.numpy())

    @hardware.full_float32()
    def sample(self, count: int, temperature: float = 0.7, seed: int = 0) -> Tensor:
        """uint8 images, from each member in turn."""
        if "pixels" not in self.scorer.ensembles:
            raise NadsError(
                "This detector models no pixels, so it cannot draw images. "
                "Fit one with --features none, or with +pixels after the backbone's name."
            )
        members = [own.flow for own in self.scorer.ensembles["pixels"].flows]
        generator = torch.Generator().manual_seed(seed)
        shares = zip(members, torch.arange(count).chunk(len(members)), strict=False)
        return quantise(
            torch.cat([m.sample(len(s), temperature, generator) for m, s in shares])
        ).cpu()


def _without_backbone_path(spec: DetectorSpec) -> DetectorSpec:
    """A backbone from a folder goes along as a copy: its path means nothing to anyone else."""
    backbone = spec.input.backbone
    if backbone is None or not (path := Path(backbone.name)).is_absolute():
        return spec
    packed = {"name": path.name, "packed": backbone.folder()}
    changes = {
        "input": spec.input.model_copy(update={"backbone": backbone.model_copy(update=packed)}),
        "settings": spec.settings | {"features": Path(spec.settings.get("features", path)).name},
    }
    return spec.model_copy(update=changes)
