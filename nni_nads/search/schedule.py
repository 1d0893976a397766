"""How far a search has come, by whichever of its trainer's limits is nearest."""

import math

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer

from ..errors import NadsError


def progress_of(trainer: Trainer) -> float:
    """From 0 to 1. Lightning counts a step for each of the two optimisers."""
    shares = [trainer.global_step / max(1, _steps(trainer) - 2)]
    if (epochs := _epochs(trainer)) and math.isinf(trainer.num_training_batches):
        shares.append(trainer.current_epoch / epochs)  # the loader does not tell its length
    for timer in _timers(trainer):
        elapsed = timer.time_elapsed()
        duration = max(elapsed + (timer.time_remaining() or 0.0), 1e-9)
        shares.append(trainer.strategy.broadcast(elapsed / duration))  # ranks must agree
    return min(1.0, max(shares))


def check_schedule(trainer: Trainer, warmup: float) -> None:
    """A warm-up that never ends would leave p(a) uniform."""
    if math.isfinite(_steps(trainer)) or _timers(trainer):
        return
    epochs = _epochs(trainer) or 1
    if (epochs - 1) / epochs < warmup < 1:
        raise NadsError(
            f"warmup={warmup} is a share of the search, whose length is unknown. Give the Trainer "
            "max_steps or max_time, or max_epochs with a data loader that has a length."
        )


def _epochs(trainer: Trainer) -> int:
    """Zero if there is no limit."""
    return max(0, trainer.max_epochs or 0)


def _steps(trainer: Trainer) -> float:
    limits = [
        trainer.max_steps,
        _epochs(trainer) and 2 * _epochs(trainer) * trainer.num_training_batches,
    ]
    return min((limit for limit in limits if limit > 0), default=math.inf)


def _timers(trainer: Trainer) -> list[Timer]:
    """`max_time` is kept by a callback."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [c for c in callbacks if isinstance(c, Timer) and c.time_remaining() is not None]
