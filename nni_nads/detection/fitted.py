"""A fitted detector: what `Detector`, the command line and the reports all run."""

import copy
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import hardware
from ..data.source import Source
from ..errors import NadsError
from ..flow.quantisation import quantise
from ..progress import Watcher, unwatched
from . import conformal, storage
from .gallery import Gallery
from .readers import Reader, reader_for
from .scorer import Scorer
from .scoring import Scored, score_batches
from .spec import DetectorSpec

log = logging.getLogger(__name__)


class Explanation(NamedTuple):
    heat: np.ndarray | None  # (items, height, width), in deviations above the usual
    nearest: list[list[str]]  # the names of each item's nearest normal items
    nearest_indices: np.ndarray  # the same, as positions among the references


@dataclass
class FittedDetector:
    spec: DetectorSpec
    reader: Reader
    scorer: Scorer
    gallery: Gallery

    @classmethod
    def load(cls, path: Path | str) -> "FittedDetector":
        folder = storage.locate(path)
        spec, tensors = storage.load(folder)
        if spec.input.precision != hardware.native_precision(spec.input.precision):
            spec = spec.in_float32()
        try:
            gallery = Gallery(**storage.under("gallery.", tensors))
            others = {name: own for name, own in tensors.items() if not name.startswith("gallery.")}
            scorer = Scorer.restore(spec, others)
        except (KeyError, RuntimeError, TypeError) as error:
            raise NadsError(f"{folder} is damaged: its JSON and weights do not match.") from error
        return cls(
            spec, reader_for(spec.input, spec.inspection), scorer.to(hardware.device()), gallery
        )

    def save(self, folder: Path, with_backbone: bool = False) -> None:
        gallery = {f"gallery.{name}": tensor for name, tensor in self.gallery.tensors().items()}
        storage.save(folder, self.spec, self.scorer.state_dict() | gallery, with_backbone)

    def in_float32(self) -> "FittedDetector":
        """A copy that computes as any machine can, with the calibration that belongs to that."""
        spec, scorer = self.spec.in_float32(), copy.deepcopy(self.scorer)
        for ensemble in scorer.ensembles.values():
            ensemble.rounded = False
        return FittedDetector(spec, reader_for(spec.input, spec.inspection), scorer, self.gallery)

    def score(
        self, source: Source, watch: Watcher = unwatched, task: str = "score", **keep: bool
    ) -> Scored:
        batches = self.reader.observe(source.as_read(self.spec.input.reading))
        scored = score_batches(self.scorer, batches, len(source), watch, task, **keep)
        for index, cause in scored.errors.items():
            log.warning(f"Cannot read {source.names[index]}: {cause}")
        return scored

    def as_shown(self, source: Source) -> Source:
        """As the detector reads it, but with what lies outside its region."""
        return source.as_read(self.spec.input.reading.model_copy(update={"region": None}))

    def calibration(self, score: str = "default") -> np.ndarray:
        if score not in self.spec.calibration:
            raise NadsError(
                f"Unknown score {score!r}. There are: {', '.join(self.spec.calibration)}."
            )
        return conformal.above_rounding(self.spec.calibration[score])

    def p_values(self, scored: Scored, score: str = "default") -> np.ndarray:
        normal = self.calibration(score)
        return conformal.p_values(scored.scores[score], normal)

    def threshold(self, score: str = "default", rate: float | None = None) -> float:
        rate = self.spec.false_alarm_rate if rate is None else rate
        return conformal.threshold(self.calibration(score), rate)

    @property
    def has_heat(self) -> bool:
        return "local" in self.spec.calibration

    def heat_threshold(self, rate: float | None = None) -> float:
        """What the heat of a normal image exceeds anywhere only at that rate."""
        rate = self.spec.false_alarm_rate if rate is None else rate
        return conformal.threshold(self.heat_calibration(), rate)

    def heat_calibration(self) -> np.ndarray:
        # Format 1 kept no hottest places, but `local` is nearly that.
        hottest = self.spec.heat_calibration.get("hottest")
        return conformal.above_rounding(hottest or self.spec.calibration["local"])

    def explain(self, source: Source, neighbours: int = 3) -> Explanation:
        scored = self.score(source, heat=True, embeddings=True)
        for index, cause in scored.errors.items():
            raise NadsError(f"Cannot read {source.names[index]}: {cause}")
        heat = None
        if scored.heat:
            grids = torch.stack(scored.heat)[:, None]
            heat = F.interpolate(grids, self.spec.input.shape[1:], mode="bilinear")[:, 0].numpy()
        indices = torch.cat([self.gallery.nearest(e, neighbours) for e in scored.embeddings])
        names = [[self.spec.references[i] for i in row] for row in indices.tolist()]
        return Explanation(heat, names, indices.numpy())

    def sample(self, count: int, temperature: float = 0.7, seed: int = 0) -> Tensor:
        """uint8 images, from each member in turn."""
        if "pixels" not in self.scorer.ensembles:
            raise NadsError(
                "This detector models no pixels, so it cannot draw images. "
                "Fit one with --features none, or with +pixels after the backbone's name."
            )
        members = self.scorer.ensembles["pixels"].flows
        generator = torch.Generator().manual_seed(seed)
        shares = zip(members, torch.arange(count).chunk(len(members)), strict=False)
        return quantise(
            torch.cat([m.sample(len(s), temperature, generator) for m, s in shares])
        ).cpu()
