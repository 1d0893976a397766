"""Drawing an ensemble's architectures from p(a), so that each of them adds something."""

from contextlib import suppress

import torch
from torch import Generator, Tensor, nn

from .distribution import Architecture, ArchitectureDistribution
from .supernet import Supernet, used_labels

_TRIES = 50  # so an architecture repeats only where all others together have a few per cent


def drawn_apart(
    distribution: ArchitectureDistribution,
    count: int,
    generator: Generator,
    supernet: Supernet,
    inputs: Tensor | None,
) -> list[Architecture]:
    drawn: list[Architecture] = []
    is_dead: dict[str, bool] = {}  # of each model that has come up
    for _ in range(count):
        repeats = []
        for _ in range(_TRIES):
            architecture = distribution.sample(generator)
            used = sorted(used_labels(supernet.space, architecture))
            model = repr([(label, architecture[label]) for label in used])
            if is_new := model not in is_dead:
                is_dead[model] = _ignores(supernet.inheriting(architecture), inputs)
            if not is_dead[model]:
                repeats.append(architecture)
                if is_new:
                    break
        drawn.append(repeats[-1] if repeats else architecture)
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
