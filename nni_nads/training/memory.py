"""The activations that a step of training keeps for its way back."""

import torch

from .. import hardware
from ..flow import Flow
from ..settings import Settings

_MIXING_OVERHEAD = 8  # a mixed edge stores about so many times the activations of a chosen one


def examples_a_step(settings: Settings, batch_size: int) -> int:
    """Of a search, in terms of what one example takes in one architecture."""
    is_hard = (settings.strategy, settings.estimator) == ("nads", "hard")
    return batch_size * settings.samples * (2 if is_hard else _MIXING_OVERHEAD)


def activation_bytes(flow: Flow) -> int:
    """Of one example: all that is saved for two, less all that is saved for one."""

    def saved(examples: int) -> int:
        kept: dict[int, torch.UntypedStorage] = {}

        def keep(tensor: torch.Tensor) -> None:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
            flow(torch.full((examples, *flow.shape), 0.5))
        return sum(storage.nbytes() for storage in kept.values())

    flow.accelerate(kernel=hardware.device().type == "cpu")
    return saved(2) - saved(1)
