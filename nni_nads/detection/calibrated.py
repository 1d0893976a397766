"""A fitted detector: what `Detector`, the command line and the reports all run."""

import logging
from collections.abc import Iterator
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
from ..flow import Flow
from ..flow.quantisation import quantise
from ..progress import Progress, Watcher, unwatched
from . import conformal, storage
from .ensemble import Ensemble, Evidence
from .gallery import Gallery, embed
from .observer import Observer
from .scorer import Scorer
from .spaces import build_flow
from .spec import DetectorSpec, View

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    scores: dict[str, np.ndarray]  # by name; higher is more unusual, and unreadable is infinite
    errors: dict[int, str]  # why each unreadable item is so, by index

    def readable(self) -> dict[str, np.ndarray]:
        return {name: np.delete(values, list(self.errors)) for name, values in self.scores.items()}


class Explanation(NamedTuple):
    heat: np.ndarray | None  # (items, height, width), in deviations above the usual
    nearest: list[list[str]]  # the names of each item's nearest normal items
    nearest_indices: np.ndarray  # the same, as positions among the references


@dataclass
class CalibratedEnsemble:
    spec: DetectorSpec
    observer: Observer
    scorer: Scorer
    gallery: Gallery

    @classmethod
    def load(cls, path: Path | str) -> "CalibratedEnsemble":
        folder = storage.locate(path)
        spec, tensors = storage.load(folder)
        try:
            gallery = Gallery(*(tensors.pop(f"gallery.{name}") for name in Gallery._fields))
            scorer = build_scorer(spec)
            scorer.load_state_dict(tensors)
        except (KeyError, RuntimeError, TypeError) as error:
            raise NadsError(f"{folder} is damaged: its JSON and weights do not match.") from error
        return cls(spec, Observer(spec.input), scorer.to(hardware.device()), gallery)

    def save(self, folder: Path) -> None:
        gallery = {f"gallery.{name}": tensor for name, tensor in self.gallery._asdict().items()}
        storage.save(folder, self.spec, self.scorer.state_dict() | gallery)

    def score(self, source: Source, watch: Watcher = unwatched, task: str = "score") -> Scored:
        """Every score of every item, in memory that grows only with the results."""
        scores = {name: np.empty(len(source)) for name in self.spec.calibration}
        errors: dict[int, str] = {}
        for indices, views, failed in self.observe(source):
            for name, values in self.scorer.scores(self.evidence(views)).items():
                scores[name][indices.start : indices.stop] = values.cpu()
            for index, cause in failed.items():
                log.warning(f"Cannot read {source.names[index]}: {cause}")
            errors |= failed
            watch(Progress(task, indices.stop, len(source)))
        for column in scores.values():
            column[list(errors)] = np.inf
        return Scored(scores, errors)

    def calibration(self, score: str = "default") -> np.ndarray:
        if score not in self.spec.calibration:
            raise NadsError(
                f"Unknown score {score!r}. There are: {', '.join(self.spec.calibration)}."
            )
        return np.array(self.spec.calibration[score])

    def p_values(self, scored: Scored, score: str = "default") -> np.ndarray:
        normal = self.calibration(score)
        return conformal.p_values(scored.scores[score], normal)

    def threshold(self, score: str = "default", rate: float | None = None) -> float:
        rate = self.spec.false_alarm_rate if rate is None else rate
        return conformal.threshold(self.calibration(score), rate)

    def recalibrate(self, scored: Scored, rate: float | None = None) -> None:
        """Take the p-values from other normal items, which training must not have seen."""
        scores = scored.readable()
        rate = self.spec.false_alarm_rate if rate is None else rate
        conformal.threshold(scores["default"], rate)  # refuses too few before anything changes
        calibration = {name: np.sort(values).tolist() for name, values in scores.items()}
        self.spec = self.spec.model_copy(
            update={"calibration": calibration, "false_alarm_rate": rate}
        )

    def explain(self, source: Source, neighbours: int = 3) -> Explanation:
        heats, nearest = [], []
        references = self.gallery.embeddings
        for _, views, errors in self.observe(source):
            for index, cause in errors.items():
                raise NadsError(f"Cannot read {source.names[index]}: {cause}")
            if (heat := self.scorer.heat(self.evidence(views))) is not None:
                full_size = F.interpolate(heat[:, None], self.spec.input.shape[1:], mode="bilinear")
                heats.append(full_size[:, 0].cpu())
            distances = torch.cdist(embed(views).cpu(), references)
            nearest.append(distances.topk(min(neighbours, len(references)), largest=False).indices)
        indices = torch.cat(nearest).numpy()
        names = [[self.spec.references[i] for i in row] for row in indices]
        return Explanation(torch.cat(heats).numpy() if heats else None, names, indices)

    def sample(self, count: int, temperature: float = 0.7, seed: int = 0) -> Tensor:
        """uint8 images, from each member in turn."""
        if "pixels" not in self.scorer.ensembles:
            raise NadsError(
                "This detector models no pixels, so it cannot draw images. "
                "Fit one with --features none, or with +pixels after the backbone's name."
            )
        members: list[Flow] = list(self.scorer.ensembles["pixels"].members)  # type: ignore[arg-type]
        generator = torch.Generator().manual_seed(seed)
        shares = zip(members, torch.arange(count).chunk(len(members)), strict=False)
        return quantise(
            torch.cat([m.sample(len(s), temperature, generator) for m, s in shares])
        ).cpu()

    def observe(self, source: Source) -> Iterator[tuple[range, dict[View, Tensor], dict[int, str]]]:
        """Batch by batch: the indices, the views, and the unreadable items."""
        for start in range(0, len(source), self.observer.batch_size):
            indices = range(start, min(start + self.observer.batch_size, len(source)))
            items, errors = source.read(indices, self.spec.input.shape)
            views = self.observer(items.to(self.scorer.scales.device))
            yield indices, views, {start + i: cause for i, cause in errors.items()}

    @torch.no_grad()
    def evidence(self, views: dict[View, Tensor]) -> dict[View, Evidence]:
        device = self.scorer.scales.device
        bfloat16 = hardware.uses_bfloat16(self.spec.input.precision)
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            return self.scorer.evidence({view: x.to(device) for view, x in views.items()})


def build_scorer(spec: DetectorSpec) -> Scorer:
    """With the architectures of `spec`, and weights that are yet to be loaded."""
    ensembles = {}
    with torch.random.fork_rng(devices=[]):
        for view, own in spec.ensembles.items():
            shape = spec.input.views[view]
            members = [build_flow(own.space, shape, own.sizes, a) for a in own.architectures]
            ensembles[view] = Ensemble(own, members)
    return Scorer(ensembles, spec.default).requires_grad_(False).eval()
