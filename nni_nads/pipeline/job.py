"""One piece of training within a stage: a search, or a flow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..files import read_json, write_json
from ..flow import Flow
from ..progress import Watcher
from ..search.distribution import ArchitectureDistribution
from ..search.mixed import candidate_values
from ..settings import Settings
from ..training.batches import Batches, NormalExamples
from ..training.callbacks import KeepBest, held_out_loss
from ..training.loop import round_length, train
from .curves import Curves
from .run import Run
from .strategies import NO_PRIOR, SEARCHES, OrderLogits, Prior, search_steps

Result = dict[str, Any]


class Job(NamedTuple):
    run: Run
    stage: str
    name: str  # which its files and curves go by
    settings: Settings
    examples: NormalExamples
    watch: Watcher

    @property
    def checkpoint(self) -> Path:
        return self.run.checkpoint(self.stage, self.name)

    def seed(self, *purpose: object) -> int:
        return self.run.seed(self.stage, self.name, *purpose)

    def searches(self, space: Any) -> bool:
        return self.settings.strategy in SEARCHES and bool(space.simplify())

    def search(self, space: Any, prior: Prior = NO_PRIOR) -> Result:
        """Learn p(a) over `space`, which becomes the supernet. Gives it, with the last figures."""
        if not self.searches(space):
            values = {label: candidate_values(own) for label, own in space.simplify().items()}
            return {"seconds": 0.0, "distribution": ArchitectureDistribution(values).to_json()}
        settings, examples, steps = self.settings, self.examples, search_steps(self.settings)
        strategy, learned = SEARCHES[settings.strategy](settings, prior)
        space = strategy.mutate_model(space)
        batches, held_out = (
            Batches(
                examples, rows, settings.search_batch_size, round_length(steps), self.seed(part)
            )
            for part, rows in (("training", examples.training), ("validation", examples.validation))
        )
        curves = self._curves(steps)
        module = train(
            space, settings, batches, steps, self.checkpoint, curves,
            strategy=strategy, held_out=held_out, callbacks=[OrderLogits()],
        )  # fmt: skip
        distribution = learned(module)
        curves.board.likeliest(distribution.probabilities, steps)
        write_json(self.run.architecture(self.name), distribution.mode)
        return {**curves.last, "distribution": distribution.to_json()}

    def train(self, flow: Flow) -> dict[str, float]:
        """Leaves `flow` at the weights of its best held-out likelihood, and gives its figures."""
        settings, examples, steps = self.settings, self.examples, self.settings.member_steps
        length, seed = round_length(steps), self.seed("batches")
        batches = Batches(examples, examples.training, settings.batch_size, length, seed)
        # A flow over features starts near its best, so it stops early.
        best = KeepBest(examples, examples.validation, stop_early=not examples.bits)
        train(
            flow,
            settings,
            batches,
            steps,
            self.checkpoint,
            curves := self._curves(steps),
            callbacks=[best],
        )
        kept = curves.bits_per_dim(
            -held_out_loss(flow, examples, best.rows)
        )  # not the last round's
        return curves.last | {"default": kept, "held_out_bits_per_dim": kept}

    def _curves(self, steps: int) -> Curves:
        folder, task = self.run.tensorboard / self.stage / self.name, f"{self.stage} {self.name}"
        return Curves(folder, task, self.examples, self.settings.search_unit, steps, self.watch)


def once(run: Run, stage: str, name: str, work: Callable[[], Result]) -> Result:
    """The result of `work`, which is done only if the run does not hold it yet."""
    if not run.result(stage, name).exists():
        write_json(run.result(stage, name), work())
    run.checkpoint(stage, name).unlink(missing_ok=True)
    return read_json(run.result(stage, name))
