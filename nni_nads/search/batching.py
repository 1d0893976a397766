"""Whether the M draws of a step can go through a model as one batch of M copies."""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from .likelihood import log_likelihood_of
from .mixed import MixedChoice


def copies(batch: Any, count: int) -> Any:
    return apply_to_collection(batch, Tensor, lambda x: torch.cat([x] * count))


def recomputes(model: nn.Module) -> bool:
    """Such a model runs again on the way back, when a separate pass's draw is no longer set."""
    return any(getattr(module, "recompute", False) is True for module in model.modules())


def can_share_a_pass(evaluator: nn.Module, batch: Any) -> bool:
    """Call it within `using_draws` of one draw. It leaves the random numbers as they were."""
    # Batch statistics would let one draw's activations leak into another's.
    if any(isinstance(module, _BatchNorm) for module in evaluator.modules()):
        return False
    if recomputes(evaluator):
        return True
    with torch.no_grad(), torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            rows = _rows(evaluator, batch)
            # Two sizes, since another dimension may equal the batch's by chance.
            return rows is not None and _rows(evaluator, copies(batch, 2)) == 2 * rows
        except (RuntimeError, ValueError, IndexError):
            return False  # a fault that is not the copies' will show again in a pass of its own


def _rows(evaluator: nn.Module, batch: Any) -> int | None:
    """The number of examples, if every choice has them as its first dimension."""
    lengths: set[Any] = set()

    def note(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        split = args if len(args) == 1 else ()  # hard draws each take a part of a lone input
        lengths.update(x.shape[:1] for x in tree_leaves((split, output)) if torch.is_tensor(x))
        # torch forbids changing such a part in place.
        if any(getattr(module, "inplace", False) for module in layer.modules()):
            lengths.add(None)

    layers = [module for module in evaluator.modules() if isinstance(module, MixedChoice)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        rows = log_likelihood_of(evaluator)(batch).numel()
    finally:
        for hook in hooks:
            hook.remove()
    return rows if lengths <= {(rows,)} else None
