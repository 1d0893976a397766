"""Zero-cost proxies: scores of an untrained network from one pass, read by hooks alone.

Those of capacity follow AZ-NAS (Lee and Ham, 2024), NASWOT (Mellor and others, 2021) and SWAP (Peng
and others, 2024). For each, higher is better.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .mixed import MixedChoice, MixedValues

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, MixedValues)
_POSITIONS = 1024  # the most that a covariance of channels is taken over
_BITS = 62  # examples, whose signs at one unit fit into an int64


class Proxies(NamedTuple):
    """The scores of one network. A *block* is a module that holds a choice, such as a cell."""

    trainability: float  # from 0 to 1, the share of the blocks that are residual
    expressivity: float  # the entropy of the principal variances, summed over the blocks' outputs
    progressivity: float  # the least that a block adds to that entropy
    weights: float  # the number of weights that ran
    naswot: float  # how much the examples differ in which units they switch on
    swap: float  # how many of the units differ in which examples switch them on


def proxies(model: nn.Module, run: Callable[[], object]) -> Proxies:
    """Score the network that `run` calls, which is `model` with one architecture drawn."""
    ends: list[tuple[Tensor, Tensor]] = []
    signs: list[Tensor] = []
    sizes: dict[int, int] = {}

    def note_block(block: nn.Module, args: Any, output: Any) -> None:
        if (inputs := _floats(args)) and (outputs := _floats(output)):
            ends.append((inputs[-1], outputs[-1]))

    def note_layer(layer: nn.Module, args: Any, output: Any) -> None:
        sizes[id(layer)] = sum(weight.numel() for weight in layer.parameters(recurse=False))
        is_activation = type(layer).__module__ == nn.ReLU.__module__ and torch.is_tensor(output)
        if is_activation and (inputs := _floats(args)):
            signs.append(inputs[0].detach().flatten(1)[:_BITS] > 0)

    with ExitStack() as hooks, torch.enable_grad():
        for block in set(_blocks(model)):
            hooks.enter_context(block.register_forward_hook(note_block))
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(note_layer))
        run()
        residuals = [_residual(x, y) for x, y in ends]
    signs = [on for on in signs if len(on) == len(signs[0])]
    with torch.autocast(next(model.parameters()).device.type, enabled=False):
        entropies = [(_entropy(x), _entropy(y)) for x, y in ends]
        patterns = _patterns(torch.cat(signs, 1)) if signs else (0.0, 0.0)
    return Proxies(
        sum(residuals) / max(1, len(residuals)),
        sum(after for _, after in entropies),
        min((after - before for before, after in entropies), default=0.0),
        sum(sizes.values()),
        *patterns,
    )


def _blocks(module: nn.Module, owner: nn.Module | None = None) -> Iterator[nn.Module]:
    """Yield the module around each choice, or the choice itself where it stands in a chain."""
    for child in module.children():
        if isinstance(child, MixedChoice):
            yield owner or child
        if isinstance(child, _CONTAINERS):
            yield from _blocks(child, owner)
        else:
            yield from _blocks(child, None if isinstance(child, nn.Sequential) else child)


def _floats(tree: Any) -> list[Tensor]:
    tensors = filter(torch.is_tensor, tree_leaves(tree))
    return [x for x in tensors if x.is_floating_point() and x.ndim > 1 and x.numel()]


def _entropy(features: Tensor) -> float:
    """Return the entropy of the variances along the principal axes of the channels."""
    # Images keep their channels second, and sequences last.
    rows = (features.movedim(1, -1) if features.ndim > 3 else features).detach().flatten(0, -2)
    rows = rows[:: math.ceil(len(rows) / _POSITIONS) | 1].float().nan_to_num(0, 0, 0)
    variances = torch.linalg.svdvals(rows - rows.mean(0)).square()
    return torch.special.entr(variances / variances.sum().clamp_min(1e-30)).sum().item()


def _residual(x: Tensor, y: Tensor) -> float:
    """Return 1 if y = x + f(x), and less the more the direct path's gain differs from one.

    That gain is the mean of the Jacobian's diagonal, which one random gradient estimates. A block
    that only copies its input has no f, and scores 0.
    """
    if x.shape != y.shape or not (x.requires_grad and y.requires_grad):
        return 0.0
    noise = torch.randn_like(y).sign()
    (back,) = torch.autograd.grad(y, x, noise, retain_graph=True, materialize_grads=True)
    gain = (back * noise).float().mean().item()
    is_copy = torch.allclose(back, gain * noise, atol=1e-3)
    return min(gain, 1 / gain) if gain > 0 and not is_copy else 0.0


def _patterns(is_on: Tensor) -> tuple[float, float]:
    """Return NASWOT and SWAP, from whether each unit is on, of shape (examples, units)."""
    spins = 2 * is_on.float() - 1
    agreements = (spins @ spins.T + is_on.shape[1]).cpu().double() / 2
    codes = (is_on.long() << torch.arange(len(is_on), device=is_on.device)[:, None]).sum(0)
    return agreements.slogdet().logabsdet.item(), len(codes.unique())
