"""`NADS`, the one-shot strategy that NNI's `NasExperiment` runs."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..errors import NadsError
from ..settings import Unit
from .distribution import ArchitectureDistribution
from .drawing import Members
from .ensemble import Ensemble
from .host import Lightning, LightningModule
from .mixed import MixedChoice
from .objective import Objective
from .retraining import Retrainer, without_nni_reports
from .sampler import ArchitectureSampler
from .start import has_untrained_candidates
from .step import Estimator, NadsModule, SearchOptions
from .supernet import Mutation, Supernet, declared_prior, used_labels

_logger = logging.getLogger(__name__)


class NADS(Mutation):
    """Neural architecture distribution search: a one-shot strategy that learns a distribution.

    Use it in a `NasExperiment` in place of `DARTS()`. Each step draws M architectures a_m from the
    distribution p(a), runs them with shared weights, and maximises the batch mean of

        WAIC(x) = mean_m log p(x | a_m) - variance_weight * var_m log p(x | a_m).

    It searches layers, inputs, cells, depths and layers' arguments. The evaluator is NNI's
    `Classification` or `Regression`, a module with a `training_step` of your own, or one with
    `log_likelihood(batch)` such as `DensityEstimation`. In a large space, p(a) first moves to the
    architectures whose untrained networks score best, unless those say nothing. That is the start.

    Args:
        samples: M, the number of architectures drawn in each step.
        objective: What to maximise in place of WAIC. It takes the log-likelihoods in `unit`, of
            shape (draws, batch), and returns a value for each example or one for the batch.
        temperature: The temperature of the Gumbel-softmax at the start.
        final_temperature: The temperature at the end, reached by geometric annealing. None keeps it
            constant.
        variance_weight: The weight of the variance in WAIC, the paper's lambda.
        unit: The unit of the log-likelihood in WAIC, "bits_per_dim" or "nats". The evaluator's
            `dimensions(batch)` counts the dimensions; without that method there is one.
        arc_learning_rate: Adam's learning rate for the logits of p(a).
        warmup: The share of the search in which only the weights train, on one draw a step. The
            default is half where untrained candidates would lose to skip connections, and else 0.
        entropy_floor: The mean entropy of a choice, in nats, below which a penalty applies.
        prior: The distribution to begin with in place of the start, such as that of a search on
            other data. Otherwise the search begins with the `weights` of the space's choices.
        prior_weight: The weight of a penalty KL(p(a) || prior). At 0 the prior is only a starting
            point; at one over the number of examples, p(a) approximates a posterior. The default
            is 0.05 towards the start, and else 0.
        time_weight: What each doubling of an architecture's time takes off the objective, in its
            unit. Times are measured on this machine, so a seed no longer decides the search alone.
        estimator: "relaxed" runs a weighted sum of the candidates, as in the paper. "hard" runs
            only the drawn candidate and trains the logits by REINFORCE. Sizes and depths are always
            hard. The default is "hard" after the start, and else "relaxed".
        batched: Whether the M draws share one forward pass. By default they do if the space allows.
        gradient_clip_val: The largest norm of the weights' gradient, also when members train.
        log_prob_every_n_step: How often the trainer's logger receives the probabilities.
        mutation_hooks: Hooks as for NNI's one-shot strategies, tried before the built-in ones.

    Example:
        >>> import torch
        >>> from nni.nas.evaluator.pytorch import DataLoader, Lightning, Trainer
        >>> from nni.nas.experiment import NasExperiment
        >>> from nni_nads import DensityEstimation
        >>> from search_spaces.glow import GlowSpace
        >>> images = torch.rand(32, 1, 8, 8)
        >>> loader = DataLoader(images, batch_size=16, shuffle=True)
        >>> trainer = Trainer(
        ...     max_epochs=1, logger=False, enable_checkpointing=False,
        ...     enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> evaluator = Lightning(DensityEstimation(), trainer, loader, loader)
        >>> space = GlowSpace((1, 8, 8), levels=1, depth=1, width=8)
        >>> experiment = NasExperiment(space, evaluator, strategy := NADS(samples=4))
        >>> experiment.run()
        True
        >>> experiment.stop()
    """

    def __init__(
        self,
        samples: int = 4,
        *,
        objective: Objective | None = None,
        temperature: float = 1.5,
        final_temperature: float | None = None,
        variance_weight: float = 1.0,
        unit: Unit = "bits_per_dim",
        arc_learning_rate: float = 0.03,
        warmup: float | None = None,
        entropy_floor: float = 0.0,
        prior: ArchitectureDistribution | None = None,
        prior_weight: float | None = None,
        time_weight: float = 0.0,
        estimator: Estimator | None = None,
        batched: bool | None = None,
        gradient_clip_val: float | None = None,
        log_prob_every_n_step: int = 10,
        mutation_hooks: list[Any] | None = None,
    ) -> None:
        super().__init__(mutation_hooks)
        if objective is not None and variance_weight != 1:
            raise NadsError("variance_weight belongs to WAIC, which your objective replaces.")
        self.options = SearchOptions(
            samples=samples,
            objective=objective,
            temperature=temperature,
            final_temperature=temperature if final_temperature is None else final_temperature,
            variance_weight=variance_weight,
            unit=unit,
            arc_learning_rate=arc_learning_rate,
            warmup=warmup,
            entropy_floor=entropy_floor,
            prior_weight=prior_weight,
            time_weight=time_weight,
            estimator=estimator,
            batched=batched,
            gradient_clip_val=gradient_clip_val,
            log_prob_every_n_step=log_prob_every_n_step,
        )
        self._prior = prior
        self._sampler: ArchitectureSampler | None = None
        self._supernet: Supernet | None = None
        self._module: NadsModule | None = None
        self._retrainer: Retrainer | None = None
        self._trainer: Any = None

    @property
    def distribution(self) -> ArchitectureDistribution:
        """The `ArchitectureDistribution` that the search has learned so far.

        Example:
            >>> len(strategy.distribution.probabilities["level0_step0_edge02"])
            9
        """
        if self._sampler is None:
            raise NadsError("NADS has no distribution before it is run on a model space.")
        return self._sampler.distribution()

    def ensemble(
        self,
        members: int = 5,
        *,
        warm_start: bool = True,
        evaluator: Lightning | None = None,
        seed: int = 0,
    ) -> Ensemble:
        """Draw architectures from the learned distribution, and train each with the evaluator.

        An architecture is not repeated while the undrawn ones hold most of the probability, and one
        whose output ignores its input is skipped.

        Args:
            members: The number of architectures to draw.
            warm_start: Whether members start from the search's shared weights, or from new ones.
            evaluator: An evaluator to use in place of the search's, to train for longer or on other
                data.
            seed: The seed of the draws, the new weights and the order of the batches.

        Returns:
            The trained `Ensemble`.

        Example:
            >>> strategy.ensemble(members=2).predict(images).uncertainty.shape
            torch.Size([32])
        """
        if not isinstance(members, Integral) or members < 1:
            raise NadsError(
                f"An ensemble needs a whole number of members above 0, not {members!r}."
            )
        if self._module is None or self._supernet is None or not self._has_run():
            raise NadsError("NADS has no ensemble before it is run on a model space.")
        retrainer = self._retrainer
        if evaluator is not None and not (retrainer and retrainer.is_of(evaluator)):
            retrainer = Retrainer(evaluator)
        if retrainer is None:
            raise NadsError(
                "This search ran outside a NasExperiment. Pass ensemble(evaluator=...)."
            )

        seeds = torch.randint(2**62, (members,), generator=torch.Generator().manual_seed(seed))
        drawn = Members(self._supernet, self.distribution, seeds.tolist(), self._module.inputs)
        searched, clip = self._module.training_module, self.options.gradient_clip_val
        with without_nni_reports():
            trained = [
                drawn.train(
                    k, retrainer.evaluator(clip, searched if warm_start else None), warm_start
                )
                for k in range(members)
            ]
        if members > 1 and all(_are_equal(trained[0], other) for other in trained[1:]):
            _logger.warning(
                "All members came out the same, so they will never disagree. Shuffle the training "
                "data, or pass warm_start=False."
            )
        kind, inputs = self._module.likelihood.kind, len(tree_leaves(self._module.inputs))
        return Ensemble(trained, drawn.architectures, self._supernet.values, kind, inputs)

    def list_models(self, sort: bool = True, limit: int | None = 1) -> Iterator[Any]:
        """Yield the `limit` most probable architectures that give different models, in order."""
        self.oneshot_module.export()  # so that the supernet runs the first of them
        ranked = self.distribution.ranked(partial(used_labels, self.supernet))
        return map(self.model_space.freeze, islice(ranked, 1 if limit is None else limit))

    def mutate_model(self, model: Any) -> Any:
        self._supernet = Supernet(model, super().mutate_model)
        if not any(isinstance(layer, MixedChoice) for layer in model.modules()):
            raise NadsError("The model space has no choice to search.")
        prior = self._prior or declared_prior(model)
        self._sampler = ArchitectureSampler(self._supernet.values, prior)
        return model

    def mutate_evaluator(self, evaluator: Lightning) -> Lightning:
        mutated = super().mutate_evaluator(evaluator)
        self._trainer = mutated.trainer
        return mutated

    def _has_run(self) -> bool:
        """Ask the trainer whether the search ran, since it may have run in spawned processes."""
        return self._trainer is not None and self._trainer.state.fn is not None

    def _initialize(self, model_space: Any, engine: Any) -> Any:
        if isinstance(model_space.evaluator, Lightning):  # or else NNI refuses it
            self._retrainer = Retrainer(model_space.evaluator)
        return super()._initialize(model_space, engine)

    def configure_oneshot_module(self, training_module: LightningModule) -> NadsModule:
        assert self._sampler is not None and self._supernet is not None, "mutate_model comes first"
        is_untrained = has_untrained_candidates(self._supernet.space)
        self._module = NadsModule(
            training_module, self._sampler, self.options, bool(self._prior), is_untrained
        )
        return self._module

    def val_dataloader(self, train_dataloader_fn: Any, val_dataloader_fn: Any) -> None:
        return None  # like DARTS, the search never validates


def _are_equal(a: torch.nn.Module, b: torch.nn.Module) -> bool:
    return repr(a) == repr(b) and all(map(torch.equal, a.parameters(), b.parameters()))
