"""`DensityEstimation`, the NNI evaluator module that trains a density."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import nni
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import NadsError
from ..flow import Flow
from ..search.host import LightningModule, Trainer
from ..search.likelihood import finite, refuse_raw_pixels
from ..settings import Optimizer
from ..waic import nats_per
from .soap import Soap

# The first steps move all weights at once, which at the full rate can blow a deep flow up.
_MIN_WARM_UP = 10


class _Recipe(NamedTuple):
    build: Callable[..., torch.optim.Optimizer]
    fall: float  # the share of the steps over which the learning rate decays


_RECIPES = {"adam": _Recipe(partial(torch.optim.Adam, fused=True), 0.5), "soap": _Recipe(Soap, 1.0)}


@nni.trace
class DensityEstimation(LightningModule):
    """Trains, by maximum likelihood, a model that returns the log-density of each example.

    Give it to NNI's `Lightning` evaluator, where `Classification` would serve a classifier. A batch
    is a float tensor, or a sequence that starts with one. Dequantise images in the data loader, so
    that all architectures of a search step see the same noise.

    Under a multi-trial strategy it reports the log-likelihood in bits per dimension: on the
    validation data, or without any on the last epoch's training data.

    Args:
        learning_rate: The learning rate of the model's weights.
        decay_steps: If given, the learning rate warms up briefly and falls to zero over so many
            steps.
        bfloat16: Whether to run the model under bfloat16 autocast.
        optimizer: "adam", or "soap", which trains a flow in fewer steps.
        weight_decay: The decay of the 2D convolutions' weights, decoupled as in AdamW.

    Example:
        >>> import torch
        >>> from nni.nas.evaluator.pytorch import DataLoader, Lightning, Trainer
        >>> from nni_nads.flow import PlainGlow
        >>> images = torch.rand(32, 1, 8, 8)
        >>> trainer = Trainer(
        ...     max_epochs=1, logger=False, enable_checkpointing=False,
        ...     enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> module = DensityEstimation(learning_rate=1e-3)
        >>> evaluator = Lightning(module, trainer, DataLoader(images, batch_size=16))
        >>> evaluator.evaluate(PlainGlow((1, 8, 8), choose=None))
    """

    def __init__(
        self,
        learning_rate: float = 1e-3,
        decay_steps: int | None = None,
        bfloat16: bool = False,
        optimizer: Optimizer = "adam",
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        if optimizer not in _RECIPES:
            raise NadsError(f"Unknown optimizer {optimizer!r}. There are: {', '.join(_RECIPES)}.")
        self.recipe = _RECIPES[optimizer]
        self.learning_rate = learning_rate
        self.decay_steps = decay_steps
        self.bfloat16 = bfloat16
        self.weight_decay = weight_decay
        self._callback_states: list[dict[str, Any]] | None = None

    def set_model(self, model: nn.Module) -> None:
        """Take the model to train. A multi-trial strategy's next one also gets a new trainer.

        NNI's sequential engine would hand it the last model's, whose epochs are used up.
        """
        super().set_model(model)
        evaluator: Any = _is_one_trial_of_many() and nni.get_current_parameter().evaluator
        if getattr(evaluator, "module", None) is not self:
            return
        options = evaluator.trainer.trace_kwargs
        callbacks = tree_leaves(options.get("callbacks") or [])
        if self._callback_states is None:
            self._callback_states = copy.deepcopy([each.state_dict() for each in callbacks])
        if evaluator.trainer.state.fn is not None:
            for callback, state in zip(callbacks, self._callback_states, strict=True):
                callback.load_state_dict(copy.deepcopy(state))  # early stopping's best, say
            evaluator.trainer = Trainer(**options)

    def log_likelihood(self, batch: Any) -> Tensor:
        """Run the model on a batch. NADS calls this method of any evaluator that has it.

        Args:
            batch: Floats of shape (batch, ...), or a sequence that starts with them.

        Returns:
            The log-density of each example in nats, of shape (batch,).

        Example:
            >>> module.log_likelihood(images).shape
            torch.Size([32])
        """
        refuse_raw_pixels(x := _examples(batch))
        if not self.bfloat16:
            return self.model(x)
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.model(x)

    def initialize_model(self, batch: Any) -> bool:
        """Initialise a flow from the first rank's batch, unless it has been. Say whether it did."""
        if not isinstance(self.model, Flow) or self.model.is_initialized:
            return False
        seen = []  # what the model is given, since a subclass may prepare the batch
        with torch.no_grad(), self.model.register_forward_pre_hook(lambda _, x: seen.extend(x)):
            self.log_likelihood(batch)
        first = seen[0] if self._trainer is None else self.trainer.strategy.broadcast(seen[0].cpu())
        with torch.autocast(seen[0].device.type, enabled=False):
            self.model.initialize(first.to(seen[0].device))
        return True

    def dimensions(self, batch: Any) -> int:
        """Count the dimensions of one example, by which nats are converted to bits per dimension.

        Args:
            batch: Floats of shape (batch, ...), or a sequence that starts with them.

        Returns:
            The model's attribute `dimensions` if it has one, or else the size of one example.

        Example:
            >>> module.dimensions(images)
            64
        """
        sizes = (x[0].numel() for x in tree_leaves(_examples(batch)))
        return getattr(self.model, "dimensions", None) or sum(sizes)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self.training and batch_idx == 0:
            self.initialize_model(batch)
        unit = nats_per("bits_per_dim", self.dimensions(batch))
        return finite(-self.log_likelihood(batch).mean() / unit)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if _is_one_trial_of_many():
            self.log("train_loss", outputs["loss"], on_step=False, on_epoch=True, sync_dist=True)

    def on_validation_end(self) -> None:
        if _is_one_trial_of_many() and not self.trainer.sanity_checking:
            fitting = self.trainer.state.fn == "fit"
            self._report(nni.report_intermediate_result if fitting else nni.report_final_result)

    def on_fit_end(self) -> None:
        if _is_one_trial_of_many():
            self._report(nni.report_final_result)

    def _report(self, report: Callable[[float], None]) -> None:
        logged = self.trainer.callback_metrics
        loss = logged.get("val_loss", logged.get("train_loss"))
        if loss is not None and self.trainer.is_global_zero:
            report(-loss.item())

    def configure_optimizers(self) -> Any:
        is_mixed = self._trainer is not None and self.trainer.precision.endswith("-mixed")
        # Under its mixed precision, Lightning refuses to clip the gradients of a fused optimiser.
        is_adam = self.recipe.build is not Soap
        build = torch.optim.Adam if is_mixed and is_adam else self.recipe.build
        optimizer = build(self._weight_groups(), self.learning_rate, (0.9, 0.99))
        if self.decay_steps is None:
            return optimizer
        schedule = partial(_warm_up_and_decay, steps=self.decay_steps, fall=self.recipe.fall)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def _weight_groups(self) -> list[dict[str, Any]]:
        weights = list(self.parameters())
        if not self.weight_decay:
            return [{"params": weights}]
        decay = {"weight_decay": self.weight_decay, "decoupled_weight_decay": True}
        return [
            {"params": [weight for weight in weights if weight.ndim != 4]},
            {"params": [weight for weight in weights if weight.ndim == 4], **decay},
        ]


def _is_one_trial_of_many() -> bool:
    """Return whether a multi-trial strategy is running this model, and so expects its metrics.

    A one-shot search has no sample, and a stage under `nnictl` reports for itself. The status
    matters because NNI leaves a finished trial's model as the current one.
    """
    model = nni.get_current_parameter()
    return getattr(model, "sample", None) is not None and model.status in ("frozen", "training")


def _examples(batch: Any) -> Tensor:
    return batch if isinstance(batch, Tensor) else batch[0]


def _warm_up_and_decay(step: int, steps: int, fall: float) -> float:
    warm_up = max(math.ceil(0.05 * steps), _MIN_WARM_UP)
    return max(0.0, min((step + 1) / warm_up, 1.0, (1 - step / steps) / fall))
