"""Teaching a detector the good items that came after its fit. No score can rise by that."""

from collections.abc import Callable, Iterable

import torch

from .. import hardware
from ..data.source import Source
from ..detection.corrections import AcceptedItems, accept_patches
from ..detection.fitted import FittedDetector
from ..detection.gallery import QUANTILES
from ..detection.scoring import Scored
from ..extractors.extraction import Batch
from ..progress import Watcher


def accept_photos(
    detector: FittedDetector, batches: Callable[[], Iterable[Batch]], count: int, watch: Watcher
) -> None:
    _accept_frames(detector, scored := detector.score_batches(batches(), count, watch, "score"))
    scorer, photos = detector.scorer, (batch.features for batch in batches())
    accept_patches(scorer.members, photos, torch.from_numpy(scored.kinds), scorer.kinds)


def accept_items(detector: FittedDetector, normal: Source, watch: Watcher) -> None:
    """Only those near or over the threshold: any other would hide outliers to no purpose."""
    scored, scorer = detector.score(normal, watch, embeddings=True), detector.scorer
    is_alarming = detector.p_values(scored.scores["default"]) <= 2 * detector.spec.false_alarm_rate
    embeddings = scored.embeddings[torch.from_numpy(is_alarming)]
    if scorer.accepted is not None:
        embeddings = torch.cat([scorer.accepted.embeddings.cpu(), embeddings])
    if len(embeddings):
        distances = torch.tensor(detector.neighbour_distances(), dtype=torch.float64)
        scores = torch.tensor(detector.spec.calibration["default"], dtype=torch.float64)
        accepted = AcceptedItems(embeddings, distances, scores.quantile(QUANTILES))
        scorer.accepted = accepted.to(hardware.device())
    _accept_frames(detector, scored)


def _accept_frames(detector: FittedDetector, scored: Scored) -> None:
    old = detector.spec.accepted_figures
    new = {name: old.get(name, []) + own.tolist() for name, own in scored.figures.items()}
    detector.spec = detector.spec.model_copy(update={"accepted_figures": new})
