"""A training's rounds, put into the user's units and sent to TensorBoard and the watcher."""

import math
from contextlib import AbstractContextManager
from typing import Any

from ..progress import Progress
from ..report.board import Board
from ..settings import Unit
from ..training.callbacks import Round
from ..waic import nats_per
from .job import Job


class Curves(AbstractContextManager["Curves"]):
    def __init__(self, job: Job, steps: int) -> None:
        self.view, self.search_unit = job.examples.view, job.settings.search_unit
        self.task, self.steps, self.watch = f"{job.stage} {job.name}", steps, job.watch
        self.board = Board(job.run.tensorboard / job.stage / job.name)
        self.pictured = 0  # a picture costs as much as many steps, so each quarter gets one
        self.last: dict[str, float] = {}

    def __call__(self, finished: Round) -> None:
        figures = dict(finished.figures)
        loss = figures.pop("loss")
        if "mean" in figures:
            figures["bits_per_dim"] = self.bits_per_dim(figures["mean"], self.search_unit)
        else:
            figures["bits_per_dim"] = self.bits_per_dim(-loss)
        if "held_out" in figures:
            figures["held_out_bits_per_dim"] = self.bits_per_dim(-figures.pop("held_out"))
        self.board.scalars(figures, finished.step)
        quarter = 4 * finished.step // self.steps
        if finished.probabilities is not None and quarter > self.pictured:
            self.pictured = quarter
            self.board.probabilities(finished.probabilities, finished.step)
        main = figures.get("held_out_bits_per_dim", figures["bits_per_dim"])
        self.last = {"default": main, **figures, "seconds": finished.seconds}
        self.watch(Progress(self.task, min(finished.step, self.steps), self.steps, self.last))

    def bits_per_dim(self, log_density: float, unit: Unit = "bits_per_dim") -> float:
        return self.view.bits_per_dim(log_density * nats_per(unit, math.prod(self.view.shape)))

    def __exit__(self, *_: Any) -> None:
        self.board.close()
