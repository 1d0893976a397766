"""One step of the search: draw M architectures, then raise their WAIC in weights and logits."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Literal

import torch
from lightning_utilities import apply_to_collection
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from ..errors import NadsError
from ..settings import Unit
from ..waic import moments, nats_per, waic
from .batching import can_share_a_pass, copies, head, recomputes
from .distribution import Architecture
from .host import BaseOneShotLightningModule, LightningModule
from .likelihood import Likelihood, finite
from .mixed import MAX_RELAXED, CannotMixError, Draws, MixedChoice, MixedInput, MixedValue
from .objective import Objective, floored, score_function
from .proxies import Proxies, proxies
from .sampler import ArchitectureSampler, single, using_draws
from .schedule import planned_batches, progress_of
from .start import PROBED_EXAMPLES, PROBES, is_worth_probing, start_logits
from .supernet import declared_prior
from .timing import doublings

Estimator = Literal["relaxed", "hard"]

_WARMUP, _FIRST_SHARPNESS = 0.5, 0.25
_START_WEIGHT = 0.05  # of the KL penalty, which keeps skip connections from taking over a start
_FAILING_NATS = 500  # since sound draws of a small density can differ by 100 on a far example
_START_SHARE = 1 / 3  # the most of a search's time that the start takes


@dataclass(frozen=True)
class SearchOptions:
    """The validated arguments of `NADS`, whose docstring explains them."""

    unit: Unit
    estimator: Estimator | None
    objective: Objective | None
    batched: bool | None
    gradient_clip_val: float | None
    samples: int = Field(ge=1)
    temperature: float = Field(gt=0)
    final_temperature: float = Field(gt=0)
    variance_weight: float = Field(ge=0)
    arc_learning_rate: float = Field(ge=0)
    entropy_floor: float = Field(ge=0)
    log_prob_every_n_step: int = Field(10, ge=1)
    prior_weight: float | None = Field(None, ge=0)
    time_weight: float = Field(0.0, ge=0)
    warmup: float | None = Field(None, ge=0, le=1)


class NadsModule(BaseOneShotLightningModule):
    """The Lightning module that runs the search, wrapped around the user's evaluator."""

    doublings: Tensor

    def __init__(
        self,
        evaluator: LightningModule,
        sampler: ArchitectureSampler,
        options: SearchOptions,
        has_prior: bool = False,
        is_untrained: bool = False,
    ) -> None:
        super().__init__(evaluator)
        self.likelihood = Likelihood(evaluator)
        self.sampler = sampler
        self.options, self._has_prior, self._is_untrained = options, has_prior, is_untrained
        self._warmup = _WARMUP * is_untrained if options.warmup is None else options.warmup
        self.objective = options.objective or partial(waic, penalty=options.variance_weight)
        self._start: Tensor | None = None  # the logits from untrained networks, if they had a say
        # A checkpoint holds them, so that a resumed search goes on with the same times.
        self.register_buffer(
            "doublings", torch.zeros_like(sampler.logits), bool(options.time_weight)
        )
        self._batched = options.batched  # None until the first batch decides
        self.inputs: Any = None  # a few examples, on which `Members` tests its draws

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        options, progress = self.options, progress_of(self.trainer)
        cooling = options.final_temperature / options.temperature
        temperature = options.temperature * cooling ** (progress or 0)
        is_warm = progress is None or progress >= self._warmup

        if self.inputs is None:
            self._begin(batch)

        self.sampler.zero_grad()
        draws, log_probs, log_likelihoods = self._draw_and_run(batch, temperature, is_warm)
        # An error counts against the batch's noise level, so that the targets' unit does not.
        noise = -2 * log_likelihoods.detach().mean() + 1e-30 if self.likelihood.is_error else 1.0
        log_likelihoods = log_likelihoods / (noise * self._nats_per(options.unit, batch))
        log_likelihoods = floored(log_likelihoods, self._failing_lag(batch))
        objective = (self.objective(log_likelihoods) if is_warm else log_likelihoods).mean()
        entropy = self.sampler.entropy()
        loss = -finite(objective) + (options.entropy_floor - entropy).relu()
        loss = loss + self._prior_weight * self.sampler.divergence()
        if options.time_weight:
            loss = loss + options.time_weight * self._expected_doublings(batch)
        if log_probs is not None and is_warm:
            loss = loss - score_function(self.objective, log_likelihoods, log_probs)
        # A model that recomputes its activations needs the draws in the backward pass too.
        with using_draws(draws, self._layers):
            self._descend(noise * loss, batch_idx, is_warm)  # the weights' rate suits that unit

        if self.loggers and batch_idx % options.log_prob_every_n_step == 0:
            self.log_probs(self._logged_probabilities())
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

    def _begin(self, batch: Any) -> None:
        """Set the distribution that the search starts from, by what the first batch shows."""
        inputs = head(batch[0] if isinstance(batch, list | tuple) else batch, 8)
        self.inputs = apply_to_collection(inputs, Tensor, lambda x: x.detach().cpu())
        initialize = getattr(self.training_module, "initialize_model", None)
        has_initialized = initialize and initialize(batch)
        if self._has_prior or self.global_step:
            return
        if has_initialized:  # such a space may have weighed its choices by the data too
            self.sampler.start_at(declared_prior(self.model))
        probes = int(min(PROBES, self.options.samples * planned_batches(self.trainer)))
        if self._is_untrained and is_worth_probing(self.sampler, probes):
            score = partial(self._proxies, head(batch, PROBED_EXAMPLES))
            logits = start_logits(self.sampler, score, probes, self._has_time_to_start)
            self._start_from(self.trainer.strategy.broadcast(logits.cpu()))
            # Candidates that the start rules out must be drawn too, or they could never disprove
            # it. So p(a) begins wider, and the KL penalty narrows it where the data do not object.
            self.sampler.logits.data.lerp_(self.sampler.log_prior, _FIRST_SHARPNESS)

    def _proxies(self, batch: Any, draws: Mapping[str, Draws]) -> Proxies:
        with self.likelihood.unlogged():
            return proxies(self.model, partial(self._run, batch, draws))

    def _has_time_to_start(self) -> bool:
        return (progress_of(self.trainer) or 0) < _START_SHARE

    def _start_from(self, logits: Tensor) -> None:
        self._start = logits
        self.sampler.log_prior.copy_(self.sampler.log_probabilities(logits))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["start"] = self._start

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (logits := checkpoint.get("start")) is not None:
            self._start_from(logits)

    @property
    def _prior_weight(self) -> float:
        default = 0.0 if self._start is None else _START_WEIGHT
        return default if self.options.prior_weight is None else self.options.prior_weight

    def _draw_and_run(
        self, batch: Any, temperature: float, is_warm: bool
    ) -> tuple[dict[str, Draws], Tensor | None, Tensor]:
        """Return the draws, the log-probabilities of their hard choices, and the log-likelihoods.

        Only running a choice shows whether its candidates can be summed. If they cannot, the choice
        gets hard draws from then on and the step is tried again.
        """
        while True:
            draws, log_probs = self._draw(temperature, is_warm)
            try:
                return draws, log_probs, self.log_likelihoods(batch, draws)
            except CannotMixError as error:
                if self.options.batched or error.label in self._hard_labels:
                    raise
                self._hard_labels.add(error.label)
                self._batched = False

    def _draw(self, temperature: float, is_warm: bool) -> tuple[dict[str, Draws], Tensor | None]:
        count = self.options.samples if is_warm else 1
        # After a start most candidates are unlikely, and a relaxed draw would run them in vain.
        if (self.options.estimator or ("relaxed" if self._start is None else "hard")) == "hard":
            return self.sampler.discrete(count)
        draws = self.sampler.relaxed(count, temperature)
        if not (labels := self._hard_labels | self._bijection_labels):
            return draws, None
        hard, log_probs = self.sampler.discrete(count, only=labels)
        return draws | hard, log_probs

    def log_likelihoods(self, batch: Any, draws: Mapping[str, Draws]) -> Tensor:
        """Return log p(x | a_m) for every draw and example, of shape (M, batch)."""
        count = len(next(iter(draws.values())).weights)
        if self._batched is None:
            with using_draws(single(draws, 0), self._layers):
                self._batched = not self._hard_labels and can_share_a_pass(self.likelihood, batch)
        if self._batched:
            return self._run(copies(batch, count), draws).view(count, -1)
        if recomputes(self):
            raise NadsError("A model that recomputes its activations needs NADS(batched=True).")
        rows, devices = [], [self.device] if self.device.type == "cuda" else []
        for m in range(count - 1):
            # The draws get the same dropout and augmentation, so that only they differ.
            with torch.random.fork_rng(devices), self.likelihood.unlogged():
                rows.append(self._run(batch, single(draws, m)))
        return torch.stack([*rows, self._run(batch, single(draws, count - 1))])

    def _run(self, batch: Any, draws: Mapping[str, Draws]) -> Tensor:
        try:
            with using_draws(draws, self._layers):
                values = self.likelihood(batch)
        except RuntimeError as error:
            drawn = {
                label: self.sampler.values[label][draw.hard[0]]
                for label, draw in draws.items()
                if draw.hard and not self._batched
            }
            if not drawn or isinstance(error, torch.OutOfMemoryError):
                raise
            raise NadsError(f"The model space does not run with {drawn}: {error}") from error
        # Half precision would round the differences between the draws away.
        return values.to(torch.promote_types(values.dtype, torch.float32))

    def _expected_doublings(self, batch: Any) -> Tensor:
        """Return the expected log2 of a draw's time, plus a constant. The first call measures."""
        if not self.doublings.any():
            self.doublings.copy_(doublings(self.sampler, partial(self._run, batch)))
        return (self.sampler.log_probabilities().exp() * self.doublings).sum()

    def _descend(self, loss: Tensor, batch_idx: int, is_warm: bool) -> None:
        """Take one optimiser step on the weights and, after the warm-up, one on the logits."""
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler else 1.0
        clip, logits = self.options.gradient_clip_val, self.sampler.logits
        logit_optimizer: Any = self.architecture_optimizers()
        # Lightning leaves autocast on for all of a manual step.
        with torch.autocast(self.device.type, enabled=False):
            # NNI clips before the scaler of 16-mixed has divided by its scale.
            self.advance_optimization(loss, batch_idx, clip and clip * scale)
            if scaler and logits.grad is not None:
                logits.grad *= scaler.get_scale() / scale  # the weights' step may have changed it
            if not is_warm:
                logits.grad = None  # the optimiser still steps, since Lightning counts its steps
            logit_optimizer.step()
        self.advance_lr_schedulers(batch_idx)

    def configure_architecture_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.sampler.parameters(), self.options.arc_learning_rate)

    def on_train_end(self) -> None:
        self._select_likeliest()
        super().on_train_end()

    def export(self) -> Architecture:
        self._select_likeliest()
        return self.sampler.distribution().mode

    def export_probs(self) -> dict[str, Any]:
        return self.sampler.distribution().probabilities

    def _select_likeliest(self) -> None:
        """Make the supernet run the most probable architecture whenever no draws are set."""
        best = self.sampler.log_probabilities().argmax(-1).tolist()
        likeliest = dict(zip(self.sampler.values, best, strict=True))
        for layer in self._layers:
            layer.likeliest = likeliest[layer.label]

    @cached_property
    def _layers(self) -> list[MixedChoice]:
        return [module for module in self.modules() if isinstance(module, MixedChoice)]

    @cached_property
    def _hard_labels(self) -> set[str]:
        """The labels of the choices that get hard draws, as their candidates have no sum."""
        values = self.sampler.values
        return {
            layer.label
            for layer in self._layers
            if len(values[layer.label]) > (1 if isinstance(layer, MixedValue) else MAX_RELAXED)
        }

    @cached_property
    def _bijection_labels(self) -> set[str]:
        """The choices among invertible layers, whose weighted sum would have no log-determinant."""
        return {
            layer.label
            for layer in self._layers
            if any(hasattr(candidate, "inverse") for candidate in layer.children())
        }

    def _logged_probabilities(self) -> dict[str, dict[Any, float]]:
        """Return the probabilities as DARTS logs them, with an `InputChoice` listed by input."""
        probabilities = self.export_probs()
        inputs = {m.label: m.n_candidates for m in self._layers if isinstance(m, MixedInput)}
        return probabilities | {
            label: {
                i: sum(p for chosen, p in probabilities[label].items() if i in chosen)
                for i in range(count)
            }
            for label, count in inputs.items()
        }

    def _failing_lag(self, batch: Any) -> float:
        """Return how far behind the best draw another has failed: a bit a dimension, in `unit`."""
        nats = max(_FAILING_NATS, self._nats_per("bits_per_dim", batch))
        return nats / self._nats_per(self.options.unit, batch)

    def _nats_per(self, unit: Unit, batch: Any) -> float:
        dimensions: Any = getattr(self.training_module, "dimensions", None)
        return nats_per(unit, dimensions(batch) if dimensions else 1)
