"""NNI's classification under a budget of CPU time, for races between strategies."""

import time
from typing import Any

from nni.nas.evaluator.pytorch import Classification, DataLoader
from pytorch_lightning import Callback, Trainer

BATCH_SIZE, LEARNING_RATE = 64, 0.01


class Budget(Callback):
    """Stops after `seconds` of CPU time or else `steps`, as the weights' rate reaches zero."""

    def __init__(self, seconds: float | None, steps: int) -> None:
        self.seconds, self.steps = seconds, steps

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.started = time.process_time()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        spent = time.process_time() - self.started
        left = 1 - (spent / self.seconds if self.seconds else trainer.global_step / self.steps)
        trainer.optimizers[0].param_groups[0]["lr"] = LEARNING_RATE * max(0, min(1, 2 * left))
        trainer.should_stop = left <= 0


def classification(
    seconds: float | None, classes: int, *sets: Any, steps: int = 0
) -> Classification:
    loaders = [DataLoader(own, BATCH_SIZE, shuffle=True, drop_last=True) for own in sets]
    return Classification(
        learning_rate=LEARNING_RATE, num_classes=classes, max_epochs=-1, accelerator="cpu",
        train_dataloaders=loaders[0], val_dataloaders=loaders[-1], limit_val_batches=0,
        callbacks=[Budget(seconds, steps)], logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
