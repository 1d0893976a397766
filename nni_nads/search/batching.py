"""Decides whether the M architectures of a search step can run in one forward pass.

That pass takes M copies of the batch, one for each architecture, and is faster than M passes.
"""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from .likelihood import Likelihood
from .mixed import MixedChoice


def copies(batch: Any, count: int) -> Any:
    """Repeat each tensor of `batch` so many times along its first axis."""
    return apply_to_collection(batch, Tensor, lambda x: torch.cat([x] * count))


def head(batch: Any, count: int) -> Any:
    """Return the first examples of `batch`, or all of it if its tensors differ in length."""
    tensors = [x for x in tree_leaves(batch) if torch.is_tensor(x)]
    if len(tensors) < len(tree_leaves(batch)) or len({x.shape[:1] for x in tensors} - {()}) != 1:
        return batch
    return apply_to_collection(batch, Tensor, lambda x: x[:count] if x.ndim else x)


def recomputes(model: nn.Module) -> bool:
    """Return whether the model recomputes its activations during the backward pass.

    Such a model needs the single pass: after separate passes only the last draw would still be set.
    """
    return any(getattr(module, "recompute", False) is True for module in model.modules())


def can_share_a_pass(likelihood: Likelihood, batch: Any) -> bool:
    """Return whether several architectures can run on copies of `batch` in one pass.

    It runs the model to find out, so call it inside `using_draws` with a single draw. The random
    state is left as it was.
    """
    evaluator = likelihood.evaluator
    # Batch statistics would let one draw's activations leak into another's.
    if any(isinstance(module, _BatchNorm) for module in evaluator.modules()):
        return False
    if recomputes(evaluator):
        return True
    if not likelihood.keeps_examples_apart:
        return False
    with torch.no_grad(), torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            rows = _count_examples(likelihood, batch)
            # Two sizes, since another dimension may equal the batch's by chance.
            return rows is not None and _count_examples(likelihood, copies(batch, 2)) == 2 * rows
        except (RuntimeError, ValueError, IndexError):
            return False  # a real fault of the model is raised again by the separate passes


def _count_examples(likelihood: Likelihood, batch: Any) -> int | None:
    """Return the number of examples, or None unless each choice has the batch as its first axis."""
    lengths: set[Any] = set()

    def note(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        split = args if len(args) == 1 else ()  # hard draws slice a layer's single input
        lengths.update(x.shape[:1] for x in tree_leaves((split, output)) if torch.is_tensor(x))
        # torch forbids changing such a slice in place.
        if any(getattr(module, "inplace", False) for module in layer.modules()):
            lengths.add(None)

    layers = [m for m in likelihood.evaluator.modules() if isinstance(m, MixedChoice)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        rows = len(likelihood(batch))
    finally:
        for hook in hooks:
            hook.remove()
    return rows if lengths <= {(rows,)} else None
