"""The layers that stand in for NNI's choices during a search: equation 2, for M draws at once.

The examples of draw m are rows m * B to (m + 1) * B of the batch.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from nni.mutable import Mutable
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..errors import NadsError
from ..mixture import Mixture, mixture_of
from .host import BaseSuperNetModule, ChosenInputs, InputChoice, LayerChoice

MAX_CANDIDATES = 1024


class Draws(NamedTuple):
    """One choice's part of M architectures."""

    candidates: Sequence[int]  # those that any draw uses
    weights: Tensor  # (M, len(candidates)); each row sums to one
    hard: Sequence[int] | None = None  # each draw's one candidate, if the rows are one-hot


def candidate_values(choice: Mutable) -> list[Any]:
    values = list(islice(choice.grid(), MAX_CANDIDATES + 1))
    if len(values) > MAX_CANDIDATES:
        raise NadsError(f"NADS takes at most {MAX_CANDIDATES} candidates a choice: {choice}.")
    return values


class MixedChoice(BaseSuperNetModule):
    """Runs the `draws` that the strategy lends it for a step, or else its likeliest value."""

    label: str
    draws: Draws | None = None
    likeliest = 0

    def resample(self, memo: dict[str, Any]) -> dict[str, Any]:
        return {}  # the strategy draws for all layers at once

    def _mix(self, run: Callable[..., Any], *inputs: Any) -> Any:
        """Weigh `run(k, *inputs)` over the candidates k. This plain sum is the specification."""
        if self.draws is None:
            return run(self.likeliest, *inputs)
        weights = self.draws.weights
        outputs = [run(k, *inputs) for k in self.draws.candidates]
        # Choosing no input at all gives None, which adds nothing.
        columns = [k for k, output in enumerate(outputs) if output is not None]

        def weighted_sum(*tensors: Tensor) -> Tensor:
            terms = (
                self._by_draw(tensor) * weights[:, k].view(-1, *[1] * tensor.ndim).to(tensor.dtype)
                for k, tensor in zip(columns, tensors, strict=True)
            )
            return sum(terms, next(terms)).flatten(0, 1)

        return tree_map(weighted_sum, *(outputs[k] for k in columns)) if columns else None

    def _by_draw(self, tensor: Tensor) -> Tensor:
        assert self.draws is not None
        count = len(self.draws.weights)
        if len(tensor) % count:
            raise NadsError(
                f"The choice {self.label!r} does not keep the batch as its first dimension, so "
                "the draws cannot share a batch. Use NADS(batched=False)."
            )
        return tensor.unflatten(0, (count, -1))


class MixedLayer(LayerChoice, MixedChoice):
    merge = True  # False keeps to the plain sum

    @classmethod
    def mutate(cls, module: nn.Module, name: str, memo: Any, mutate_kwargs: Any) -> Any:
        if type(module) is LayerChoice:
            return cls(module.candidates, label=module.label)
        return None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        takes_one_tensor = not kwargs and len(args) == 1 and torch.is_tensor(args[0])
        if self.draws is not None and self.draws.hard is not None and takes_one_tensor:
            parts = zip(self.draws.hard, self._by_draw(args[0]), strict=True)
            return tree_map(lambda *ys: torch.cat(ys), *(self._run(k, part) for k, part in parts))
        return self._mix(lambda k, *inputs: self._run(k, *inputs, **kwargs), *args)

    def _run(self, k: int, *args: Any, **kwargs: Any) -> Any:
        return self[self.names[k]](*args, **kwargs)


@mixture_of.register
def _(edge: MixedLayer) -> Mixture:
    if edge.draws is None:
        return Mixture([edge[edge.names[edge.likeliest]]], None)
    operations = list(edge)
    used, weights, hard = edge.draws
    return Mixture([operations[k] for k in used], weights, may_merge=edge.merge and hard is None)


class MixedInput(InputChoice, MixedChoice):
    """Each allowed set of inputs is one candidate, so `n_chosen` above one is exact too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.subsets = [ChosenInputs(v, self.reduction) for v in candidate_values(self.choice)]

    @classmethod
    def mutate(cls, module: nn.Module, name: str, memo: Any, mutate_kwargs: Any) -> Any:
        if type(module) is InputChoice:
            return cls(module.n_candidates, module.n_chosen, module.reduction, label=module.label)
        return None

    def forward(self, candidate_inputs: list[Tensor]) -> Any:
        return self._mix(lambda k, inputs: self.subsets[k](inputs), candidate_inputs)
