"""The multi-scale flow of Kingma and Dhariwal (2018), with searched coupling networks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import NadsError
from ..waic import nats_per
from .autoregression import CONTEXTS, Autoregression, Contexts
from .base import CouplingFlow, Latent
from .bounds import BOUNDS, SigmoidBound
from .cell import Candidates, Choose
from .layers import ActNorm, AffineCoupling, Logit, MaskedCoupling, PrincipalAxes, zeroed
from .levels import Level
from .operations import IMAGE_OPERATIONS, DenseConv
from .pixel_transforms import PIXEL_TRANSFORMS, Increasing, PixelTransform
from .quantisation import require_unit_range

Couplings = Mapping[str, Callable[[int, nn.Module], nn.Module]]  # of the channels and a network
Masks = Mapping[str, Callable[[int, torch.Size], Tensor]]  # of the step and the shape
_PRIOR_LIMIT = 4.0


class Glow(CouplingFlow):
    """A multi-scale flow over images, in which each coupling network is a cell of five edges.

    This class builds one architecture. `search_spaces.glow.GlowSpace` is the search space of all.

    Args:
        shape: The (channels, height, width) of an image, whose values lie in [0, 1].
        levels: The number of levels. Each halves the height and the width.
        depth: The number of steps in a level: actnorm, a 1x1 convolution and a coupling each.
        width: The number of hidden channels in a cell. The CPU kernel needs a multiple of 16.
        extra_operations: The names of installed operations that an edge may also choose.
        operations: The candidates of an edge, in place of the paper's nine. Each name maps to a
            function from a width to a module that keeps the shape (batch, width, H, W).
        couplings: The candidates of a coupling, in place of the affine one. Each name maps to a
            function from the channels and a coupling network to a module, whose `forward` returns
            its output and a log-determinant of shape (batch, H, W), and which has an `inverse`.
        masks: Further candidates of a coupling, each affine. Each name maps to a function from the
            step's number and its (channels, H, W) to booleans, which are true where a value stays.
        choose: A function `choose(label, candidates)` that returns the module of each choice.
            `candidates` maps each name to a function that builds it.

    Example:
        >>> import torch
        >>> flow = Glow((1, 8, 8), choose=lambda label, candidates: candidates["sep_conv_3x3"]())
        >>> images = torch.rand(16, 1, 8, 8)
        >>> flow.initialize(images)
        >>> flow(images).shape, flow.sample(2).shape
        (torch.Size([16]), torch.Size([2, 1, 8, 8]))
    """

    takes = ("image",)
    kernel_size = 3
    bounds: Candidates = {"sigmoid": SigmoidBound}
    clips = False

    def __init__(
        self,
        shape: Sequence[int],
        *,
        couplings: Couplings | None = None,
        masks: Masks | None = None,
        **options: Any,
    ) -> None:
        self.couplings, self.masks = couplings or {}, masks or {}
        super().__init__(shape, **options)

    def _build(self, levels: int, depth: int, width: int, choose: Choose) -> None:
        channels, rows, columns = self.shape
        if min(rows, columns) < 2**levels:
            raise NadsError(
                f"{levels} levels need images of at least {2**levels} pixels a side, "
                f"but these are {rows}x{columns}."
            )

        def coupling(level: int, step: int, channels: int) -> nn.Module:
            label = self._label(level, step)

            def network(channels: int) -> nn.Module:
                return self.coupling_network(channels, width, label, choose)

            if not self.couplings and not self.masks:
                cell, bound = network(channels), _one_of(self.bounds, f"{label}_scale", choose)
                return AffineCoupling(channels, cell, bound, self.clips)
            builders = {
                name: lambda build=build: build(channels, network(channels))
                for name, build in self.couplings.items()
            } | {
                name: lambda mask=mask: MaskedCoupling(partial(mask, step), network(2 * channels))
                for name, mask in self.masks.items()
            }
            return _one_of(builders, f"{label}_coupling", choose)

        self.logit = self._first_layer(choose)
        self.levels = nn.ModuleList(
            Level(
                (channels << i, rows >> i, columns >> i),
                depth,
                i == levels - 1,
                partial(coupling, i),
            )
            for i in range(levels)
        )

    def _label(self, level: int, step: int) -> str:
        return f"level{level}_step{step}"

    def _first_layer(self, choose: Choose) -> Any:
        return Logit()

    def encode(self, x: Tensor) -> list[Latent]:
        x, log_det = self.logit(x)
        latents = []
        for level in self.levels:
            x, left = level(x, log_det)
            log_det = torch.zeros_like(x[:, 0])
            latents += left
        return latents

    def decode(self, zs: Sequence[Tensor]) -> Tensor:
        x, remaining = zs[-1], list(zs)
        for level in list(self.levels)[::-1]:
            x = level.inverse(x, remaining)  # type: ignore[operator]
        return self.logit.inverse(x)

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        """Set each actnorm so that its output on `x` has zero mean and unit variance."""
        hooks = [
            layer.register_forward_pre_hook(lambda layer, inputs: layer.initialize(*inputs))
            for layer in self.modules()
            if isinstance(layer, ActNorm | PrincipalAxes)
        ]
        try:
            self(x[:256])
        finally:  # if they stayed, they would reset the actnorms on every batch
            for hook in hooks:
                hook.remove()

    @property
    def is_initialized(self) -> bool:
        return any(bool(m.log_scale.any()) for m in self.modules() if isinstance(m, ActNorm))


class AdaptiveGlow(Glow):
    """A `Glow` that also chooses how it maps its pixels, and how each level scales and ends.

    A level may end in an autoregressive step. An edge may also be a dense convolution, so that Glow
    itself is one of its architectures. The steps of a level share their choices. `initialize` also
    starts each level on the principal axes of its input, which stand in for a Haar wavelet and
    decorrelate the colours too.

    Args:
        shape: The (channels, height, width) of an image, whose values lie in [0, 1].
        pixel_transforms: The candidates for the map of each pixel's value, by name. Each builds an
            `Increasing`.
        bounds: The candidates for the map from a network's output to a log-scale, by name.
        contexts: The candidates for the network of a level's autoregressive step, by name. Each
            builds a module such as `MaskedConv`, from the given channels and the latents' shape.
        clips: Whether a coupling's network sees its input clipped to ±3, which keeps a flow that
            can expand from blowing up. The values themselves pass unclipped.
        **options: The other arguments of `Glow`.

    Example:
        >>> import torch
        >>> flow = AdaptiveGlow((1, 8, 8), choose=lambda _, built: next(iter(built.values()))())
        >>> flow(torch.rand(16, 1, 8, 8)).shape
        torch.Size([16])
    """

    operations = {"conv_1x1": DenseConv, **IMAGE_OPERATIONS}
    draws_alike = True

    def __init__(
        self,
        shape: Sequence[int],
        *,
        pixel_transforms: Candidates = PIXEL_TRANSFORMS,
        bounds: Candidates = BOUNDS,
        contexts: Contexts = CONTEXTS,
        clips: bool = True,
        **options: Any,
    ) -> None:
        self.pixel_transforms, self.bounds, self.contexts = pixel_transforms, bounds, contexts
        self.clips = clips
        super().__init__(shape, **options)

    def _build(self, levels: int, depth: int, width: int, choose: Choose) -> None:
        super()._build(levels, depth, width, choose)
        built: list[Any] = list(self.levels)
        for k, level in enumerate(built):
            channels, sides = 4 * self.shape[0] << k, [side >> k + 1 for side in self.shape[1:]]
            level.axes, level.prior.limit = PrincipalAxes(channels), _PRIOR_LIMIT
            level.steps[0].mix.start_as_identity()  # so the wide axes predict the narrow ones
            kept = 0 if level.last else channels // 2
            leaving = (channels - kept, *sides)
            contexts = {
                name: partial(build, kept, leaving) for name, build in self.contexts.items()
            }
            level.autoregression = Autoregression(_one_of(contexts, f"level{k}_context", choose))

    def _label(self, level: int, step: int) -> str:
        return f"level{level}"

    def _first_layer(self, choose: Choose) -> Any:
        return PixelTransform(_one_of(self.pixel_transforms, "pixels", choose))

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        """Fit each pixel map to `x`, and start the steps for the one that is then likeliest."""
        require_unit_range(x)
        choice, start = self.logit.increasing, super().initialize

        def start_with(candidate: Increasing, examples: Tensor) -> None:
            self.logit.increasing = candidate
            candidate.initialize(examples[:1024].clamp(0, 1))
            start(examples)

        def held_out_bits(candidate: Increasing) -> float:
            start_with(candidate, x[: (len(x) + 1) // 2])
            nats = self(x[len(x) // 2 :][:256]).mean().item()
            return -nats / nats_per("bits_per_dim", x[0].numel())

        candidates = [module for module in choice.modules() if isinstance(module, Increasing)]
        try:
            bits = torch.tensor(list(map(held_out_bits, candidates)) if candidates[1:] else [0.0])
            start_with(candidates[int(bits.argmin())], x)
        finally:
            self.logit.increasing = choice
        if candidates[1:]:
            self._weigh(choice, bits)

    def _weigh(self, choice: Any, bits: Tensor) -> None:
        """Let a search space note the bits per dimension of the untrained flow under each map."""


class PlainGlow(Glow):
    """Glow with its authors' fixed coupling network of three convolutions, as a baseline.

    Args:
        shape: The (channels, height, width) of an image, whose values lie in [0, 1].
        couplings: The candidates of a coupling, as for `Glow`.
        masks: Further candidates of a coupling, as for `Glow`.
        **options: `levels`, `depth` and `width`, as for `Glow`, and `choose`, which may be None.

    Example:
        >>> import torch
        >>> PlainGlow((1, 8, 8), choose=None)(torch.rand(16, 1, 8, 8)).shape
        torch.Size([16])
    """

    draws_alike = True

    def coupling_network(self, channels: int, width: int, label: str, choose: Choose) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(channels // 2, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
            nn.ReLU(),
            zeroed(nn.Conv2d(width, channels, 3, padding=1)),
        )


def _one_of(candidates: Candidates, label: str, choose: Choose) -> nn.Module:
    """Build the choice among `candidates`, or the only one if there is nothing to choose."""
    return choose(label, candidates) if len(candidates) > 1 else next(iter(candidates.values()))()
