"""Gets from an evaluator what NADS needs: a log-likelihood for each example."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import DivergedError, NadsError
from .host import LightningModule, SupervisedLearningModule

Kind = Literal["classifier", "density", "regressor"]

_OF_CLASSES = {F.cross_entropy, F.nll_loss}
_OF_ERRORS = {F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss}


def finite(loss: Tensor) -> Tensor:
    """Return `loss`, or raise `DivergedError` if it is NaN or infinite."""
    if not loss.isfinite():
        raise DivergedError(f"The loss turned {loss.item()}. Try a lower learning_rate.")
    return loss


def refuse_raw_pixels(x: Any) -> None:
    """Raise on uint8 input, for which a continuous density gives plausible but wrong numbers."""
    if isinstance(x, Tensor) and x.dtype == torch.uint8:
        raise NadsError(
            "A density takes floats, not torch.uint8. Dequantise pixels from 0 to 255 first: "
            "(x + torch.rand(x.shape)) / 256. For a model of discrete values, pass x.long()."
        )


class Likelihood:
    """An evaluator's method `log_likelihood`, or else minus its `training_step`'s loss, by example.

    Attributes:
        functions: The loss functions of torch that the step has called so far.
    """

    def __init__(self, evaluator: LightningModule) -> None:
        self.evaluator = evaluator
        self.functions: set[Callable[..., Tensor]] = set()
        self.is_given = callable(getattr(evaluator, "log_likelihood", None))
        if not self.is_given and not is_overridden("training_step", evaluator):
            raise self._refusal("has no training_step")

    @property
    def kind(self) -> Kind:
        criterion = getattr(self.evaluator, "criterion", None)
        if isinstance(criterion, nn.CrossEntropyLoss) or self.functions & _OF_CLASSES:
            return "classifier"
        return "density" if self.is_given else "regressor"

    @property
    def is_error(self) -> bool:
        """Whether the loss is a distance in the targets' unit, and so lacks a noise level."""
        return bool(self.functions) and self.functions <= _OF_ERRORS

    @property
    def keeps_examples_apart(self) -> bool:
        """Whether an example's value surely depends on it alone. A user's step may mix them."""
        step = type(self.evaluator).training_step
        return self.is_given or step is SupervisedLearningModule.training_step

    def __call__(self, batch: Any) -> Tensor:
        """Return a value for each example, of shape (batch,)."""
        if not self.is_given:
            return -self._losses(batch)
        values = self.evaluator.log_likelihood(batch)
        if not torch.is_tensor(values) or not values.ndim:
            raise self._refusal("gives one log_likelihood for the whole batch")
        return by_example(values).sum(1)

    @contextmanager
    def unlogged(self) -> Iterator[None]:
        """Drop what the step logs, for passes that are not the batch's one pass on record."""
        log, self.evaluator.log = self.evaluator.log, lambda *_, **__: None
        try:
            yield
        finally:
            self.evaluator.log = log

    def _losses(self, batch: Any) -> Tensor:
        """Split the step's loss among the examples. Their mean has its value and its gradient."""
        trainer = self.evaluator._trainer
        with _Recorder() as recorder:
            loss = loss_of(
                self.evaluator.training_step(batch, trainer.fit_loop.batch_idx if trainer else 0)
            )
        self.functions |= {term.function for term in recorder.terms}
        if loss is not None and loss.numel() > 1:
            return by_example(loss).mean(1)
        shares = [] if loss is None else [term.share_of(loss) for term in recorder.terms]
        if not (found := [share for share in shares if share is not None]):
            raise self._refusal("makes one loss for the whole batch, by no loss function of torch")
        return loss + sum(share for share in found if share.shape == found[0].shape)

    def _refusal(self, cause: str) -> NadsError:
        return NadsError(
            f"NADS needs a loss for each example, and {type(self.evaluator).__name__} {cause}. Let "
            "training_step use a loss such as F.cross_entropy or return shape (batch,), or add a "
            "method log_likelihood(batch) of that shape."
        )


def loss_of(output: Any) -> Any:
    """Return the loss in what a `training_step` returned."""
    return output["loss"] if isinstance(output, Mapping) else output


def by_example(values: Tensor) -> Tensor:
    """Reshape to (batch, values of one example), such as its pixels or steps."""
    return values.reshape(len(values), -1)


class _Term(NamedTuple):
    function: Callable[..., Tensor]
    reduced: Tensor
    unreduced: Tensor

    def share_of(self, loss: Tensor) -> Tensor | None:
        """Return what each example adds to `loss` above the mean, or None if this is not in it."""
        weight: Tensor | None = torch.ones(())
        if loss is not self.reduced and loss.requires_grad:
            if not self.reduced.requires_grad:
                return None
            (weight,) = torch.autograd.grad(loss.sum(), self.reduced, None, True, allow_unused=True)
        if weight is None or not self.unreduced.ndim:
            return None
        each = by_example(self.unreduced).mean(1)
        # A sum, weights of classes and ignored labels all make the reduction differ from the mean.
        scale = (weight * self.reduced).sum() / each.mean()
        return scale.detach().nan_to_num(0, 0, 0) * (each - each.mean())


class _Recorder(TorchFunctionMode):
    """Lets each of torch's loss functions run as it was called, and once more without reduction."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[_Term] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if kwargs and isinstance(kwargs.get("reduction"), str):
            self.terms.append(_Term(func, result, func(*args, **kwargs | {"reduction": "none"})))
        return result
