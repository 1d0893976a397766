"""`NADS`, as NNI sees it."""

from typing import Any

from ..errors import NadsError
from ..settings import Unit
from .distribution import ArchitectureDistribution
from .host import LightningModule, OneShotStrategy
from .mixed import MixedChoice, MixedInput, MixedLayer, candidate_values
from .sampler import ArchitectureSampler
from .step import Estimator, NadsModule, SearchOptions


class NADS(OneShotStrategy):
    """Neural architecture distribution search: a one-shot strategy that learns p(a).

    Each step draws M architectures that share weights, and maximises the batch mean of

        WAIC(x) = mean_m log p(x | a_m) - variance_weight * var_m log p(x | a_m).

    It searches any model space of `LayerChoice` and `InputChoice`. The evaluator is NNI's
    `Classification`, or a module with `log_likelihood(batch)` such as `DensityEstimation`.

    >>> strategy = NADS(samples=4)
    >>> NasExperiment(space, evaluator, strategy).run()  # doctest: +SKIP
    >>> space.freeze(strategy.distribution.sample())  # doctest: +SKIP

    Args:
        samples: M, the architectures drawn in each step.
        temperature: Of the Gumbel-softmax, at the start.
        final_temperature: Where geometric annealing ends. None keeps `temperature`.
        variance_weight: The lambda of WAIC.
        unit: Of the log-likelihood in WAIC. The dimensions are the evaluator's
            `dimensions(batch)`, or one if it has no such method.
        arc_learning_rate: Adam's rate for the logits.
        warmup: The share of the search in which only the weights learn.
        entropy_floor: A choice's mean entropy, in nats, below which the logits are pushed back.
        estimator: "relaxed" is the paper's. "hard" runs only the drawn candidates, and moves the
            logits by a score-function gradient.
        prune_below: Candidates whose probability falls below this stop being run.
        batched: Whether the draws share one pass. By default they do, unless the space has batch
            normalisation.
        gradient_clip_val: The largest norm of the weights' gradient.
    """

    def __init__(
        self,
        samples: int = 4,
        *,
        temperature: float = 1.5,
        final_temperature: float | None = None,
        variance_weight: float = 1.0,
        unit: Unit = "bits_per_dim",
        arc_learning_rate: float = 0.03,
        warmup: float = 0.0,
        entropy_floor: float = 0.0,
        estimator: Estimator = "relaxed",
        prune_below: float = 0.0,
        batched: bool | None = None,
        gradient_clip_val: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.options = SearchOptions(
            samples=samples,
            temperature=temperature,
            final_temperature=temperature if final_temperature is None else final_temperature,
            variance_weight=variance_weight,
            unit=unit,
            arc_learning_rate=arc_learning_rate,
            warmup=warmup,
            entropy_floor=entropy_floor,
            estimator=estimator,
            prune_below=prune_below,
            batched=batched,
            gradient_clip_val=gradient_clip_val,
        )
        self._sampler: ArchitectureSampler | None = None

    @property
    def distribution(self) -> ArchitectureDistribution:
        """p(a) as it stands: probabilities, log_prob, sample, mode and entropy."""
        if self._sampler is None:
            raise NadsError("NADS has no distribution before it is run on a model space.")
        return self._sampler.distribution()

    def default_mutation_hooks(self) -> list[Any]:
        return [MixedLayer.mutate, MixedInput.mutate]

    def mutate_model(self, model: Any) -> Any:
        model = super().mutate_model(model)
        values = {label: candidate_values(choice) for label, choice in model.simplify().items()}
        mixed = {layer.label for layer in model.modules() if isinstance(layer, MixedChoice)}
        if others := [label for label in values if label not in mixed and len(values[label]) > 1]:
            raise NadsError(
                f"NADS searches LayerChoice and InputChoice only. Fix these to one value: {others}."
            )
        if not mixed:
            raise NadsError("The model space has no LayerChoice or InputChoice to search.")
        self._sampler = ArchitectureSampler(values)
        return model

    def configure_oneshot_module(self, training_module: LightningModule) -> NadsModule:
        assert self._sampler is not None, "mutate_model comes first"
        return NadsModule(training_module, self._sampler, self.options)

    def val_dataloader(self, train_dataloader_fn: Any, val_dataloader_fn: Any) -> None:
        return None  # like DARTS, the search never validates
