"""Draws an ensemble's architectures from the searched distribution, and trains them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import Any

import torch
from torch import Generator
from torch.utils._pytree import tree_leaves

from .distribution import Architecture, ArchitectureDistribution
from .freezing import frozen_within
from .host import Lightning, LightningModule
from .supernet import Supernet, used_labels

_DRAWS = 50  # architectures sampled for each member, of which one is kept
_CONTENDERS = 8  # of those, which are compared by their loss


class Members:
    """One architecture for each seed, drawn from the distribution, and a way to train each.

    Member k depends only on the first k + 1 seeds, so members can train in separate processes. An
    architecture is not repeated while the undrawn ones hold most of the probability.

    Args:
        inputs: A batch of examples. If given, architectures whose output is the same for all of
            them are skipped.
        loss: If given, a member is the one of a few draws whose model, with the shared weights,
            has the least loss.
    """

    def __init__(
        self,
        supernet: Supernet,
        distribution: ArchitectureDistribution,
        seeds: Sequence[int],
        inputs: Any = None,
        loss: Callable[[Any], float] | None = None,
    ) -> None:
        self.supernet, self.seeds, self.inputs = supernet, seeds, inputs
        self.architectures: list[Architecture] = []
        losses: dict[str, float] = {}

        def loss_of(draw: Architecture) -> float:
            if loss is not None and str(draw) not in losses:  # the likeliest come up often
                losses[str(draw)] = loss(frozen_within(supernet.space, draw))
            return losses[str(draw)]

        for seed in seeds:
            generator = Generator().manual_seed(seed)
            draws = [distribution.sample(generator) for _ in range(_DRAWS)]
            taken = list(map(self._effective_choices, self.architectures))
            new = [draw for draw in draws if self._effective_choices(draw) not in taken]
            order = new + draws if 2 * len(new) > _DRAWS else draws
            if loss is not None:
                order = sorted(order[:_CONTENDERS], key=loss_of)
            self.architectures.append(next(filterfalse(self._ignores_input, order), draws[0]))

    def train(
        self,
        index: int,
        evaluator: Lightning,
        warm_start: bool,
        prepare: Callable[[Any], None] = lambda model: None,
    ) -> LightningModule:
        """Train the member at `index`, and return the evaluator's module, which holds its model.

        Args:
            evaluator: A new evaluator, since a Lightning trainer can fit only once.
            warm_start: Whether to start from the search's shared weights, or from new ones.
            prepare: Called with the model before it is trained.
        """
        start = self.supernet.inheriting if warm_start else self.supernet.fresh
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(self.seeds[index] + 1)
            prepare(model := start(self.architectures[index]))
            evaluator.module.set_model(model)
            # An architecture may have no weights to train.
            if any(weight.requires_grad for weight in evaluator.module.parameters()):
                evaluator.evaluate(model.train())
        evaluator.module.trainer = None
        evaluator.module.zero_grad()
        return evaluator.module

    def _effective_choices(self, architecture: Architecture) -> Architecture:
        """Leave out the choices that make no difference to the architecture's model."""
        return {k: architecture[k] for k in used_labels(self.supernet.space, architecture)}

    @torch.no_grad()
    def _ignores_input(self, architecture: Architecture) -> bool:
        """Return whether all inputs get the same output, as when no path crosses a cell."""
        tensors = [x for x in tree_leaves(self.inputs) if torch.is_tensor(x) and x.ndim]
        if all((x == x[:1]).all() for x in tensors):
            return False
        model = self.supernet.inheriting(architecture)
        # The evaluator may call its model differently, or dequantise the input first.
        with suppress(Exception):
            outputs = model.cpu().eval()(self.inputs)
            return bool(torch.allclose(outputs, outputs[:1], rtol=1e-6))
        return False
