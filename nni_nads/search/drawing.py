"""Drawing an ensemble's architectures from p(a), so that each of them adds something."""

from contextlib import suppress

import torch
from torch import Generator, Tensor, nn

from .distribution import Architecture, ArchitectureDistribution
from .supernet import Supernet, used_labels

_DRAWS = 50  # for each member


def drawn_apart(
    distribution: ArchitectureDistribution,
    count: int,
    generator: Generator,
    supernet: Supernet,
    inputs: Tensor | None,
) -> list[Architecture]:
    """None repeats while the others together are likelier than those already drawn."""

    def effective(architecture: Architecture) -> Architecture:
        return {label: architecture[label] for label in used_labels(supernet.space, architecture)}

    drawn: list[Architecture] = []
    for _ in range(count):
        draws = [distribution.sample(generator) for _ in range(_DRAWS)]
        taken = [effective(own) for own in drawn]
        new = [own for own in draws if effective(own) not in taken]
        order = new + draws if 2 * len(new) > _DRAWS else draws
        live = (own for own in order if not _ignores(supernet.inheriting(own), inputs))
        drawn.append(next(live, draws[0]))
    return drawn


@torch.no_grad()
def _ignores(model: nn.Module, inputs: Tensor | None) -> bool:
    """Whether it gives all `inputs` one output, as where a cell has no path through it."""
    if inputs is None or (inputs == inputs[0]).all():
        return False
    with suppress(TypeError, RuntimeError):  # an evaluator may call its model in any other way
        outputs = model.cpu().eval()(inputs)
        return bool(torch.allclose(outputs, outputs[:1], rtol=1e-6))
    return False
