"""The base class of flows: invertible maps from data to standard normal variables."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .cell import Cell, Choose
from .chain import Chain
from .operations import IMAGE_OPERATIONS, Operations, extended
from .quantisation import require_floats

# The forms of input. An "image" is (channels, height, width) with values in [0, 1], and a "map" of
# features has that shape with any values. No flow takes a "photo", which may have any size.
Form = Literal["image", "map", "vector", "photo"]


class Latent(NamedTuple):
    """One group of a flow's latent variables, with its share of the log-determinant.

    A multi-scale flow gives one for each level.

    Attributes:
        z: The variables, of shape (batch, channels, height, width). They are standard normal under
            the model.
        log_det: Each position's share of log |det df/dx|, of shape (batch, height, width).
        covers_image: Whether the positions form a grid over the whole input, and so can be shown as
            a heat map.
        inputs: What the level took in, of shape (batch, channels, height, width), if the flow
            gives it. The score `typicality` reads its contrast, or else that of `z`.
        features: What a network of the level made of the image, of shape (batch, k, height, width),
            if the flow gives it. The score `typicality` reads its mean response.

    Example:
        >>> import torch
        >>> latent = Latent(z=torch.zeros(1, 2, 1, 1), log_det=torch.zeros(1, 1, 1))
    """

    z: Tensor
    log_det: Tensor
    covers_image: bool = True
    inputs: Tensor | None = None
    features: Tensor | None = None

    def log_density(self) -> Tensor:
        """Compute log N(z; 0, I) + log_det at each position.

        Returns:
            Each position's share of log p(x) in nats, of shape (batch, height, width).

        Example:
            >>> latent.log_density()  # -log(2 pi), for two variables at zero
            tensor([[[-1.8379]]])
        """
        constant = self.z.shape[1] * math.log(2 * math.pi)
        return self.log_det - 0.5 * (self.z.square().sum(1) + constant)


class Flow(nn.Module):
    """A density by change of variables: log p(x) = log N(f(x); 0, I) + log |det df/dx|.

    A subclass sets `shape`, and defines f as `encode` and its inverse as `decode`.

    Attributes:
        shape: The shape of one example.
        takes: The forms of input that the flow can model, of "image", "map" and "vector".
        draws_alike: Whether a search leaves most draws near the likeliest architecture. If so,
            the presets let an ensemble on pixels take most of its steps together.

    Example:
        >>> import torch
        >>> class Shift(Flow):
        ...     def __init__(self, shape):
        ...         super().__init__()
        ...         self.shape, self.mean = shape, torch.nn.Parameter(torch.zeros(shape))
        ...
        ...     def encode(self, x):
        ...         return [Latent(x - self.mean, log_det=torch.zeros_like(x[:, 0]))]
        ...
        ...     def decode(self, zs):
        ...         return zs[0] + self.mean
        >>> flow, x = Shift((1, 4, 4)), torch.rand(8, 1, 4, 4)
    """

    shape: tuple[int, ...]
    takes: ClassVar[tuple[Form, ...]] = ("image", "map", "vector")
    draws_alike: ClassVar[bool] = False

    def encode(self, x: Tensor) -> list[Latent]:
        """Map examples to their latent variables.

        Args:
            x: Floats of shape (batch, *shape). Images are dequantised, with values in [0, 1].

        Returns:
            One `Latent` for each group of variables. Together they hold as many numbers as `x`.

        Example:
            >>> [latent.z.shape for latent in flow.encode(x)]
            [torch.Size([8, 1, 4, 4])]
        """
        raise NotImplementedError

    def decode(self, zs: Sequence[Tensor]) -> Tensor:
        """Map latent variables back to examples, inverting `encode`.

        Args:
            zs: The `z` of each `Latent`, in the order that `encode` gives them.

        Returns:
            Examples of shape (batch, *shape).

        Example:
            >>> torch.allclose(flow.decode([latent.z for latent in flow.encode(x)]), x)
            True
        """
        raise NotImplementedError

    def initialize(self, x: Tensor) -> None:
        """Set the weights that depend on the data, such as actnorm's, before training.

        The base class does nothing.

        Args:
            x: Training examples of shape (batch, *shape).

        Example:
            >>> flow.initialize(x)
        """

    @property
    def is_initialized(self) -> bool:
        """Whether `initialize` has run. If not, `DensityEstimation` runs it on its first batch."""
        return True

    def accelerate(self, *, kernel: bool = True, recompute: bool = False) -> None:
        """Switch on fast or memory-saving paths, which give the same numbers as the plain code.

        Layers that a path does not implement, such as replaced or hooked ones, still run the plain
        code.

        Args:
            kernel: Whether to run cells through the compiled CPU kernel.
            recompute: Whether to store no activations, and recover them in the backward pass by
                inverting each step.

        Example:
            >>> flow.accelerate(recompute=True)
        """
        for module in self.modules():
            if isinstance(module, Cell):
                module.fast = kernel
            elif isinstance(module, Chain):
                module.recompute = recompute

    def forward(self, x: Tensor) -> Tensor:
        """Compute the exact log-density of each example.

        Args:
            x: Floats of shape (batch, *shape). Images are dequantised, with values in [0, 1].

        Returns:
            log p(x) in nats, of shape (batch,).

        Example:
            >>> flow(x).shape
            torch.Size([8])
        """
        require_floats(x)
        return torch.stack([latent.log_density().sum((1, 2)) for latent in self.encode(x)]).sum(0)

    @torch.no_grad()
    def sample(
        self, count: int, temperature: float = 1.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw new examples from the density.

        Args:
            count: The number of examples.
            temperature: The standard deviation of the latent noise. Below 1, samples are less
                varied.
            generator: A source of randomness on the CPU. The default is torch's global one.

        Returns:
            Examples of shape (count, *shape).

        Example:
            >>> flow.sample(3, temperature=0.7).shape
            torch.Size([3, 1, 4, 4])
        """
        like = next(self.parameters())
        latents = self.encode(like.new_zeros(1, *self.shape))
        noise = [torch.randn(count, *z.shape[1:], generator=generator) for z, *_ in latents]
        return self.decode([temperature * z.to(like) for z in noise])


class CouplingFlow(Flow):
    """A flow of affine couplings whose networks are searched cells. `Glow` lists the arguments."""

    operations: Operations = IMAGE_OPERATIONS  # the candidates of each edge
    kernel_size: ClassVar[int]  # of a cell's first and last convolutions

    def __init__(
        self,
        shape: Sequence[int],
        *,
        levels: int = 2,
        depth: int = 4,
        width: int = 32,
        extra_operations: Sequence[str] = (),
        operations: Operations | None = None,
        choose: Choose,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.operations = extended(operations or self.operations, extra_operations)
        self._build(levels, depth, width, choose)

    def _build(self, levels: int, depth: int, width: int, choose: Choose) -> None:
        raise NotImplementedError

    def coupling_network(self, channels: int, width: int, label: str, choose: Choose) -> nn.Module:
        """Build the network of one affine coupling. Override it to search other networks.

        Args:
            channels: The number of channels that the coupling acts on.
            width: The number of hidden channels.
            label: A name that is unique to this coupling, for the labels of its choices.
            choose: The constructor's `choose`.

        Returns:
            A module from the first half of the channels, (batch, channels // 2, H, W), to a shift
            and a scale for each of the others: (batch, channels, H, W) if `channels` is even.

        Example:
            >>> import torch
            >>> from nni_nads.flow import Glow
            >>> choose = lambda label, candidates: candidates["skip"]()
            >>> network = Glow((1, 8, 8), choose=choose).coupling_network(4, 16, "extra", choose)
            >>> network(torch.zeros(1, 2, 4, 4)).shape
            torch.Size([1, 4, 4, 4])
        """
        return Cell(
            channels // 2,
            2 * (channels - channels // 2),
            width,
            size=self.kernel_size,
            operations=self.operations,
            label=label,
            choose=choose,
        )
