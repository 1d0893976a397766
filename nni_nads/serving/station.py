"""A detector that stays loaded, and judges photos as they come. Watching and serving share it."""

import logging
from pathlib import Path

import numpy as np

from ..data.snapshot import Snapshot
from ..detection.drift import DriftCount
from ..detection.fitted import FittedDetector
from ..errors import NadsError
from ..progress import unwatched
from .marks import Marks
from .verdicts import Judge, Verdict

log = logging.getLogger(__name__)

DRIFT_WINDOW = 50  # photos


class Station:
    def __init__(
        self,
        run: Path,
        score: str = "default",
        rate: float | None = None,
        masks: Path | None = None,
        overlays: Path | None = None,
        with_boxes: bool = False,
    ) -> None:
        self.detector = detector = FittedDetector.load(run)
        if len(detector.spec.input.shape) != 3:
            raise NadsError(f"The detector in {run} takes rows of numbers, and no photos.")
        self.score, self.threshold = score, detector.threshold(score, rate)
        self.rate = detector.spec.false_alarm_rate if rate is None else rate
        self.masks, self.overlays, self.with_boxes = masks, overlays, with_boxes
        self.drift: str | None = None  # the advice on the last full window, if it had drifted
        self._window = DriftCount(detector.spec)
        if detector.spec.estimate:
            log.warning(detector.spec.estimate.note)
        # The first pass builds and imports what it needs, which no real photo should wait for.
        _, height, width = detector.spec.input.typical_shape
        self._verdict(Snapshot("blank", lambda: np.zeros((height, width, 3), np.uint8)))

    def judge(self, photo: Snapshot) -> Verdict:
        verdict = self._verdict(photo, self.masks, self.overlays)
        if not verdict.error:
            self._window.add(verdict.is_drifted, verdict.is_alarm, verdict.fault)
        if self._window.items == DRIFT_WINDOW:
            self.drift, self._window = self._window.drift.advice, DriftCount(self.detector.spec)
            if self.drift:
                log.warning(self.drift)
        return verdict

    def _verdict(
        self, photo: Snapshot, masks: Path | None = None, overlays: Path | None = None
    ) -> Verdict:
        marks = Marks(self.detector.as_shown(photo), masks, overlays, self.with_boxes)
        judge = Judge(self.detector, photo, self.score, self.rate, marks, unwatched)
        (verdict,) = judge.verdicts(range(1))
        return verdict
