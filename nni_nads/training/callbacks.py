"""Lightning callbacks that report, select weights and save after each round of training.

A round is a fixed number of steps, which Lightning sees as one epoch.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor

from ..flow.quantisation import bits_per_dimension
from .batches import Batches, NormalExamples

_PATIENCE = 3  # rounds without a better held-out likelihood
_MAX_HELD_OUT = 512


class Round(NamedTuple):
    """The report on one finished round of training."""

    step: int
    seconds: float  # of training so far
    figures: dict[str, float]
    probabilities: dict[str, dict[Any, float]] | None  # during a search


class Rounds(Callback):
    """Seeds the loaders and torch at the start of each round, and reports its mean metrics."""

    def __init__(self, loaders: Sequence[Batches], report: Callable[[Round], object]) -> None:
        self.loaders, self.report = loaders, report
        self.seconds = 0.0
        self.figures: dict[str, list[Tensor]] = defaultdict(list)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in self.loaders:
            loader.first_step = trainer.current_epoch * loader.steps
            loader.rank, loader.ranks = trainer.global_rank, trainer.world_size
        torch.manual_seed(
            self.loaders[0].seed
            - trainer.current_epoch * trainer.world_size
            - trainer.global_rank
            - 1
        )
        self.figures.clear()
        self.started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        for name, value in (outputs if isinstance(outputs, dict) else {"loss": outputs}).items():
            self.figures[name].append(value.detach())
        self.round_seconds = time.perf_counter() - self.started

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.seconds += self.round_seconds
        if trainer.is_global_zero:
            figures = {name: torch.stack(v).mean().item() for name, v in self.figures.items()}
            if "held_out" in trainer.callback_metrics:
                figures["held_out"] = trainer.callback_metrics["held_out"].item()
            step = (trainer.current_epoch + 1) * self.loaders[0].steps
            probabilities = None
            if hasattr(pl_module, "export_probs"):
                probabilities, temperature = _softmax_of(pl_module)
                figures.setdefault("temperature", temperature)
            self.report(Round(step, self.seconds, figures, probabilities))

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]


def _softmax_of(search: Any) -> tuple[dict[str, dict[Any, float]], float]:
    """Return a search's probabilities, and the temperature at which NNI's layers mix by them."""
    layers = [module for module in search.modules() if isinstance(module, torch.nn.Softmax)]
    with ExitStack() as hooks:
        for layer in layers:  # or GumbelDARTS would export one noisy draw
            hooks.enter_context(layer.register_forward_hook(lambda _, x, __: x[0].softmax(-1)))
        return search.export_probs(), max((getattr(m, "tau", 1.0) for m in layers), default=1.0)


class KeepBest(Callback):
    """Restores the weights with the best validation likelihood, counting the initial ones."""

    def __init__(self, examples: NormalExamples, rows: range, stop_early: bool) -> None:
        self.examples, self.rows, self.stop_early = examples, rows[:_MAX_HELD_OUT], stop_early
        self.best: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.best:
            self._evaluate(trainer, pl_module, rounds=0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rounds = trainer.current_epoch + 1
        self._evaluate(trainer, pl_module, rounds)
        if self.stop_early and rounds - self.best["rounds"] >= _PATIENCE:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.load_state_dict(self.best["weights"])

    def _evaluate(self, trainer: Trainer, module: Any, rounds: int) -> None:
        loss = mean_loss(module.model, self.examples.held_out(self.rows))
        loss = trainer.strategy.broadcast(loss)
        trainer.callback_metrics["held_out"] = torch.tensor(loss)
        if not self.best or loss < self.best["loss"]:
            weights = {name: value.cpu().clone() for name, value in module.state_dict().items()}
            self.best = {"loss": loss, "rounds": rounds, "weights": weights}

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict


@torch.no_grad()
def mean_loss(flow: torch.nn.Module, x: Tensor) -> float:
    """Return the flow's negative log-density in bits per dimension, or infinity if it blows up."""
    device = next(flow.parameters()).device
    total = sum(
        flow(batch.to(device)).sum().item() for batch in x.split(max(1, 2**18 // x[0].numel()))
    )
    loss = bits_per_dimension(total / len(x), x[0].numel(), bits=0)
    return loss if math.isfinite(loss) else math.inf


class SaveRound(Checkpoint):
    """Saves a checkpoint after every round but the last."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # After the last round a resume would have nothing to run, and would skip `on_train_end`.
        if not trainer.should_stop and trainer.current_epoch + 1 != trainer.max_epochs:
            trainer.save_checkpoint(self.path)
