"""Measures the progress of a search, which sets its temperature and ends its warm-up."""

import math

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer


def progress_of(trainer: Trainer) -> float | None:
    """Return the share used of the nearest limit on epochs, steps or time; None without any."""
    epochs, batches = max(0, trainer.max_epochs or 0), trainer.num_training_batches
    # Lightning counts a step for each of the two optimisers.
    limits = [trainer.max_steps, epochs and 2 * epochs * batches]
    shares = [trainer.global_step / max(1, steps - 2) for steps in limits if steps > 0]
    if epochs and math.isinf(batches):  # the loader does not tell its length
        shares.append(trainer.current_epoch / epochs)
    for timer in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
            elapsed = timer.time_elapsed()
            share = elapsed / max(elapsed + remaining, 1e-9)
            shares.append(trainer.strategy.broadcast(share))  # ranks must agree
    return min(1.0, max(shares)) if shares else None


def planned_batches(trainer: Trainer) -> float:
    """Return how many batches the limits on epochs and steps allow; it may be infinite."""
    epochs = max(0, trainer.max_epochs or 0)
    limits = [trainer.max_steps / 2, epochs and epochs * trainer.num_training_batches]
    return min((batches for batches in limits if batches > 0), default=math.inf)
