"""Training curves: each round's figures, in bits per dimension, for TensorBoard and progress."""

import math
from pathlib import Path
from statistics import fmean

from scipy.special import entr

from ..common.progress import Progress, Watcher
from ..figures.board import MAIN, SEARCHED, Board
from ..settings import Unit
from ..training.batches import NormalExamples
from ..training.callbacks import Round
from ..waic import nats_per


class Curves:
    """A callback that reports each finished round of a search or of a member's training."""

    def __init__(
        self,
        folder: Path,
        task: str,
        examples: NormalExamples,
        search_unit: Unit,
        steps: int,
        watch: Watcher,
    ) -> None:
        self.examples, self.search_unit = examples, search_unit
        self.task, self.steps, self.watch, self.board = task, steps, watch, Board(folder)
        self.pictured = 0  # a picture costs as much as many steps, so each quarter gets one
        self.last: dict[str, float] = {}

    def __call__(self, finished: Round) -> None:
        figures = dict(finished.figures)
        loss = figures.pop("loss")
        if "mean" in figures:
            figures["bits_per_dim"] = self.bits_per_dim(figures["mean"], self.search_unit)
            for name in ("waic", "mean"):  # on the scale of the run's `held_out_waic`
                figures[name] = -self.bits_per_dim(figures[name], self.search_unit)
        else:
            figures["bits_per_dim"] = bits = self.bits_per_dim(-loss)
            if finished.probabilities:  # DARTS runs one mixture, so its WAIC has no variance
                entropy = fmean(entr([*p.values()]).sum() for p in finished.probabilities.values())
                figures |= {"waic": -bits, "mean": -bits, "variance": 0.0, "entropy": entropy}
        if "held_out" in figures:
            figures["held_out_bits_per_dim"] = self.bits_per_dim(-figures.pop("held_out"))
        self.board.scalars(self._tagged(figures), finished.step)
        quarter = 4 * finished.step // self.steps
        if finished.probabilities is not None and quarter > self.pictured:
            self.pictured = quarter
            self.board.probabilities(finished.probabilities, finished.step)
        main = figures.get("held_out_bits_per_dim", figures["bits_per_dim"])
        self.last = {"default": main, **figures, "seconds": finished.seconds}
        self.watch(Progress(self.task, min(finished.step, self.steps), self.steps, self.last))

    def bits_per_dim(self, log_density: float, unit: Unit = "bits_per_dim") -> float:
        return self.examples.bits_per_dim(
            log_density * nats_per(unit, math.prod(self.examples.shape))
        )

    def _tagged(self, figures: dict[str, float]) -> dict[str, float]:
        """Return the figures under the names of their charts, which end in their units."""
        tagged = {}
        for name, value in figures.items():
            if name.endswith("bits_per_dim"):
                tagged[f"{MAIN}/{name}"] = value
            elif name in ("waic", "mean"):
                tagged[f"{MAIN if name == 'waic' else SEARCHED}/{name}_bits_per_dim"] = value
            else:
                units = {"variance": f"_{self.search_unit}_squared", "entropy": "_nats"}
                tagged[f"{SEARCHED}/{name}{units.get(name, '')}"] = value
        return tagged
