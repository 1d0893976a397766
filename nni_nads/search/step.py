"""One step of the search: draw M architectures, and raise WAIC in weights and logits together."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import torch
from lightning_utilities import apply_to_collection
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import NadsError
from ..settings import Unit
from ..waic import moments, nats_per, waic
from .distribution import Architecture
from .host import BaseOneShotLightningModule, LightningModule
from .likelihood import finite, log_likelihood_of
from .mixed import Draws, MixedChoice
from .sampler import ArchitectureSampler, lent, single

Estimator = Literal["relaxed", "hard"]


@dataclass(frozen=True)
class SearchOptions:
    """See `NADS`."""

    unit: Unit
    estimator: Estimator
    batched: bool | None
    gradient_clip_val: float | None
    samples: int = Field(ge=1)
    temperature: float = Field(gt=0)
    final_temperature: float = Field(gt=0)
    variance_weight: float = Field(ge=0)
    arc_learning_rate: float = Field(ge=0)
    warmup: float = Field(ge=0, le=1)
    entropy_floor: float = Field(ge=0)
    prune_below: float = Field(ge=0, lt=1)


class NadsModule(BaseOneShotLightningModule):
    def __init__(
        self, evaluator: LightningModule, sampler: ArchitectureSampler, options: SearchOptions
    ) -> None:
        super().__init__(evaluator)
        log_likelihood_of(evaluator)  # refuses an unfit evaluator before any training
        self.sampler = sampler
        self.options = options

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        options, progress = self.options, self._progress()
        cooling = options.final_temperature / options.temperature
        temperature = options.temperature * cooling**progress
        if options.estimator == "relaxed":
            draws, log_probs = self.sampler.relaxed(options.samples, temperature), None
        else:
            draws, log_probs = self.sampler.discrete(options.samples)

        logit_optimizer: Any = self.architecture_optimizers()
        logit_optimizer.zero_grad()
        with lent(draws, self._layers):  # a model that recomputes needs them on the way back too
            log_likelihoods = self.log_likelihoods(batch, draws) / self._nats_per_unit(batch)
            objective = waic(log_likelihoods, options.variance_weight).mean()
            entropy = self.sampler.entropy()
            loss = -finite(objective) + (options.entropy_floor - entropy).relu()
            if log_probs is not None:
                loss = loss - score_function(log_likelihoods, log_probs, options.variance_weight)
            self.advance_optimization(loss, batch_idx, options.gradient_clip_val)
        if progress < options.warmup:
            logit_optimizer.zero_grad()
        logit_optimizer.step()
        self.advance_lr_schedulers(batch_idx)
        if options.prune_below:
            self.sampler.prune(options.prune_below)

        mean, variance = moments(log_likelihoods.detach())
        figures = {
            "waic": objective.detach(),
            "mean": mean.mean(),
            "variance": variance.mean(),
            "entropy": entropy.detach(),
            "temperature": torch.tensor(temperature),
        }
        self.log_dict(figures)
        return {"loss": -figures["waic"], **figures}

    def log_likelihoods(self, batch: Any, draws: Mapping[str, Draws]) -> Tensor:
        """log p(x | a_m) for every draw and example, of shape (M, batch)."""
        log_likelihood = log_likelihood_of(self.training_module)
        count = len(next(iter(draws.values())).weights)
        if self._batched:
            with lent(draws, self._layers):
                copies = apply_to_collection(batch, Tensor, lambda x: torch.cat([x] * count))
                return log_likelihood(copies).view(count, -1)
        # Such a module runs again on the way back, when each pass's own draw is no longer lent.
        if any(getattr(module, "recompute", False) is True for module in self.modules()):
            raise NadsError("A model that recomputes its activations needs NADS(batched=True).")
        rows = []
        for m in range(count):
            with lent(single(draws, m), self._layers):
                rows.append(log_likelihood(batch))
        return torch.stack(rows)

    def configure_architecture_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.sampler.parameters(), self.options.arc_learning_rate)

    def on_train_end(self) -> None:
        self._settle()
        super().on_train_end()

    def export(self) -> Architecture:
        self._settle()
        return self.sampler.distribution().mode

    def export_probs(self) -> dict[str, Any]:
        return self.sampler.distribution().probabilities

    def _settle(self) -> None:
        """Outside a step, the supernet runs the likeliest architecture."""
        best = self.sampler.log_probabilities().argmax(-1).tolist()
        likeliest = dict(zip(self.sampler.values, best, strict=True))
        for layer in self._layers:
            layer.likeliest = likeliest[layer.label]

    @cached_property
    def _layers(self) -> list[MixedChoice]:
        return [module for module in self.modules() if isinstance(module, MixedChoice)]

    @cached_property
    def _batched(self) -> bool:
        if self.options.batched is not None:
            return self.options.batched
        # Batch statistics would let one draw's activations leak into another's.
        return not any(isinstance(module, _BatchNorm) for module in self.modules())

    def _nats_per_unit(self, batch: Any) -> float:
        dimensions: Any = getattr(self.training_module, "dimensions", None)
        return nats_per(self.options.unit, dimensions(batch) if dimensions else 1)

    def _progress(self) -> float:
        """From 0 to 1. Lightning counts a step for each of the two optimisers."""
        trainer = self.trainer
        limits = [trainer.max_steps, 2 * (trainer.max_epochs or -1) * trainer.num_training_batches]
        total = min((limit for limit in limits if limit > 0), default=float("inf"))
        return min(1.0, trainer.global_step / max(1, total - 2))


def score_function(log_likelihoods: Tensor, log_probs: Tensor, penalty: float) -> Tensor:
    """A term worth zero, whose gradient estimates that of WAIC in the logits without bias.

    Each draw is rewarded with the WAIC of all draws, less that of the others: a baseline that it
    has no part in.
    """
    values, count = log_likelihoods.detach(), len(log_likelihoods)
    others = (1 - torch.eye(count).to(values)) / max(1, count - 1)
    baselines = torch.stack([waic(values, penalty, weights).mean() for weights in others])
    advantages = waic(values, penalty).mean() - baselines
    return (advantages * (log_probs - log_probs.detach())).sum()
