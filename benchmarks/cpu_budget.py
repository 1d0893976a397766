"""NNI's classification under a budget of CPU time, for races between strategies."""

import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nni.nas.evaluator.pytorch import Classification, DataLoader
from nni.nas.experiment import NasExperiment
from nni.nas.space import model_context
from nni.nas.strategy import DARTS
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Timer
from torch.utils.data import TensorDataset, random_split

from nni_nads import Ensemble
from nni_nads.data.reader import open_data
from nni_nads.search.retraining import Retrainer, without_nni_reports
from nni_nads.search.schedule import progress_of

BATCH_SIZE, LEARNING_RATE = 64, 0.01


class CpuTimer(Timer):
    def on_train_start(self, *_: Any) -> None:
        self.started = time.process_time()

    def time_elapsed(self, *_: Any) -> float:
        return time.process_time() - self.started if hasattr(self, "started") else 0.0


class Decay(Callback):
    """In the second half of the budget, the weights' rate falls to zero."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        left = 1 - progress_of(trainer)
        trainer.optimizers[0].param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * left)


def labelled(data: Path, name: str, side: int, count: int) -> TensorDataset:
    """Read some images of `data`/NAME.npy in colour, with the labels of NAME-labels.npy."""
    source = open_data(data / f"{name}.npy")
    chosen = np.sort(np.random.default_rng(0).permutation(len(source))[:count])
    images = source.read(chosen, (3, side, side)).values / 127.5 - 1
    return TensorDataset(images, torch.tensor(np.load(data / f"{name}-labels.npy")[chosen]).long())


def classification(
    seconds: float | None, classes: int, *sets: Any, steps: int = -1
) -> Classification:
    timers = [CpuTimer(timedelta(seconds=seconds), verbose=False)] if seconds else []
    loaders = [DataLoader(items, BATCH_SIZE, shuffle=True, drop_last=True) for items in sets]
    return Classification(
        learning_rate=LEARNING_RATE, num_classes=classes, max_epochs=-1, accelerator="cpu",
        train_dataloaders=loaders[0], val_dataloaders=loaders[-1], limit_val_batches=0,
        callbacks=[Decay(), *timers], max_steps=steps, logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip


def search(
    space: Any, strategy: Any, data: Any, seconds: float, classes: int, work: Path
) -> dict[str, Any]:
    """The architecture that it finds best."""
    # DARTS moves its weights on one half of the data, and its logits on the other.
    sets = random_split(data, [0.5, 0.5]) if isinstance(strategy, DARTS) else [data]
    experiment = NasExperiment(space, classification(seconds, classes, *sets), strategy)
    experiment.config.experiment_working_directory = str(work / "experiments")
    experiment.run()
    [best] = experiment.export_top_models(formatter="dict")
    experiment.stop()
    return best


def built(space: Callable[[], Any], architecture: dict[str, Any]) -> torch.nn.Module:
    with model_context(architecture):
        return space()


def trained(models: Iterable[torch.nn.Module], by: Classification) -> Ensemble:
    """Train each model with a copy of the evaluator, as NADS trains its members."""
    modules = []
    with without_nni_reports():
        for model in models:
            (evaluator := Retrainer(by).evaluator()).evaluate(model.train())
            modules.append(evaluator.module)
    return Ensemble(modules, [], {})
