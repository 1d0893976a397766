"""A training's rounds, put into the user's units and sent to TensorBoard and the watcher."""

import math
from contextlib import AbstractContextManager
from typing import Any

from ..detection.spec import View
from ..progress import Progress, Watcher
from ..report.board import Board
from ..waic import nats_per
from .callbacks import Round
from .plan import Plan
from .run import Run


class Curves(AbstractContextManager["Curves"]):
    def __init__(
        self, run: Run, plan: Plan, stage: str, view: View, steps: int, watch: Watcher
    ) -> None:
        settings = plan.views[view]
        dimensions = math.prod(plan.input.views[view])
        self.bits = settings.bits if view == "pixels" else 0
        self.to_bits = nats_per(settings.search_unit, dimensions) / nats_per(
            "bits_per_dim", dimensions
        )
        self.task, self.steps, self.watch = f"{stage} {view}", steps, watch
        self.board = Board(run.tensorboard / stage / view)
        self.pictured = 0  # a picture costs as much as many steps, so each quarter gets one
        self.last: dict[str, float] = {}

    def __call__(self, finished: Round) -> None:
        figures = dict(finished.figures)
        loss = figures.pop("loss")
        figures["bits_per_dim"] = self.bits + (
            -figures["mean"] * self.to_bits if "mean" in figures else loss
        )
        if "held_out" in figures:
            figures["held_out_bits_per_dim"] = self.bits + figures.pop("held_out")
        self.board.scalars(figures, finished.step)
        quarter = 4 * finished.step // self.steps
        if finished.probabilities is not None and quarter > self.pictured:
            self.pictured = quarter
            self.board.probabilities(finished.probabilities, finished.step)
        main = figures.get("held_out_bits_per_dim", figures["bits_per_dim"])
        self.last = {"default": main, **figures, "seconds": finished.seconds}
        self.watch(Progress(self.task, min(finished.step, self.steps), self.steps, self.last))

    def __exit__(self, *_: Any) -> None:
        self.board.close()
