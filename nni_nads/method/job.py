"""What one stage of a fit needs to train the flows of one extractor."""

from ..common.progress import Watcher
from ..training.batches import Batches
from ..training.loop import round_length
from .cache import RowCache
from .curves import Curves


class Job:
    """The data, settings, seeds and files of one stage's training on the extractor `name`."""

    def __init__(self, cache: RowCache, stage: str, name: str, watch: Watcher) -> None:
        self.cache, self.run = cache, cache.run
        self.stage, self.name, self.watch = stage, name, watch
        self.settings, self.examples = cache.plan.flows[name], cache.examples(name)
        self.checkpoint = self.run.checkpoint(stage, name)

    def seed(self, *purpose: object) -> int:
        return self.run.seed(self.stage, self.name, *purpose)

    def batches(self, rows: range, size: int, steps: int, purpose: str) -> Batches:
        return Batches(self.examples, rows, size, round_length(steps), self.seed(purpose))

    def curves(self, steps: int) -> Curves:
        folder, task = self.run.tensorboard / self.stage / self.name, f"{self.stage} {self.name}"
        return Curves(folder, task, self.examples, self.settings.search_unit, steps, self.watch)
