"""Copies the search's evaluator, so that each member of an ensemble trains with a new one."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from nni.runtime.trial_command_channel import (
    TrialCommandChannel,
    get_default_trial_command_channel,
    set_default_trial_command_channel,
)
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from ..errors import NadsError
from .host import Lightning, LightningModule, Trainer
from .likelihood import Likelihood, finite, loss_of


class Retrainer:
    """Remembers an evaluator as it was before the search, and makes unused copies of it.

    A Lightning trainer, its callbacks and its module can fit only once, so each member needs a
    copy.
    """

    def __init__(self, evaluator: Lightning) -> None:
        if not isinstance(evaluator, Lightning):
            raise NadsError(f"Members need a Lightning evaluator, not {type(evaluator).__name__}.")
        Likelihood(evaluator.module)
        self._evaluator = evaluator
        self._datamodule = copy.copy(evaluator.datamodule)  # NNI replaces its loaders in place
        self._failure: Exception | None = None
        try:
            self._module = without_model(evaluator.module)
            self._options = copy.deepcopy(evaluator.trainer.trace_kwargs)
        except Exception as error:  # raised later, and only if an ensemble is asked for
            self._failure = error

    def is_of(self, evaluator: Lightning) -> bool:
        return evaluator is self._evaluator

    def evaluator(self, clip: float | None = None, searched: nn.Module | None = None) -> Lightning:
        """Return a new copy of the evaluator.

        Args:
            clip: The largest gradient norm, unless the trainer sets one.
            searched: The module that the search trained. Its weights outside the model, such as a
                learned noise level, are copied.
        """
        if self._failure is not None:
            raise NadsError(
                "Each member needs a copy of the evaluator's module and of its trainer's "
                f"arguments, and these cannot be copied: {self._failure}"
            ) from self._failure
        module, options = copy.deepcopy((self._module, self._options))
        if searched is not None and self._evaluator.module is searched:
            module.load_state_dict(searched.state_dict(), strict=False)  # it has no model yet
        has_step = is_overridden("training_step", module)  # the search may not have needed one
        module.training_step = partial(_mean_loss if has_step else _maximum_likelihood, module)
        if options.get("gradient_clip_val") is None:
            options["gradient_clip_val"] = clip
        source = self._evaluator
        return Lightning(
            module,
            Trainer(**options),
            source.train_dataloaders,
            source.val_dataloaders,
            datamodule=copy.copy(self._datamodule),
            fit_kwargs={k: v for k, v in source.fit_kwargs.items() if k != "ckpt_path"},
        )


def without_model(module: LightningModule) -> LightningModule:
    """Copy a Lightning module, leaving out the model and the logging that a search attached."""
    bare = copy.copy(module)
    vars(bare)["_modules"] = {k: v for k, v in module._modules.items() if k != "_model"}
    vars(bare).pop("log", None)
    return copy.deepcopy(bare)


def _maximum_likelihood(module: LightningModule, batch: Any, batch_idx: int) -> Tensor:
    return finite(-module.log_likelihood(batch).mean())


def _mean_loss(module: LightningModule, batch: Any, batch_idx: int) -> Any:
    """Run the module's own step, which for the search's sake may give a loss for each example."""
    output = type(module).training_step(module, batch, batch_idx)
    if (loss := loss_of(output)) is None:
        return None
    return {**output, "loss": loss.mean()} if isinstance(output, Mapping) else loss.mean()


class _NullChannel(TrialCommandChannel):
    def send_metric(self, *args: Any, **kwargs: Any) -> None:
        pass


@contextmanager
def without_nni_reports() -> Iterator[None]:
    """Drop the metrics that members report to NNI, which would count as the enclosing trial's."""
    channel = get_default_trial_command_channel()
    set_default_trial_command_channel(_NullChannel())
    try:
        yield
    finally:
        set_default_trial_command_channel(channel)
