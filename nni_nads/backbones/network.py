"""What every backbone's network is: pixels in, features out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .preprocessing import Preprocessing

_SEARCHED_TWELFTHS, _SEARCHED_STRIDES = (7, 8, 9, 11, 12), (8, 16)


class Layer(NamedTuple):
    """Where a map is taken, in the terms of either kind of network."""

    depth: float  # the share of a transformer's blocks that it has passed
    stride: int  # of the stage, in a network of stages

    def block(self, blocks: int) -> int:
        """Counted from 0."""
        return math.ceil(round(self.depth * blocks, 6)) - 1


class Network(nn.Module):
    """Maps normalised images `(n, 3, H, W)` to a map for each layer, or a vector for None."""

    def __init__(self, model: Any, preprocessing: Preprocessing, patch: int = 1) -> None:
        super().__init__()
        self.model, self.preprocessing, self.patch = model, preprocessing, patch

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The nearest size of which the model sees every pixel."""
        patch = self.patch
        return max(1, round(height / patch)) * patch, max(1, round(width / patch)) * patch

    @property
    def stride(self) -> int:
        """The side, in pixels, of one position of the finest inspected layer."""
        return min(_SEARCHED_STRIDES)

    def searched_layers(self) -> dict[str, Layer]:
        """By name, the layers among which the search for defects chooses, shallow ones first."""
        return {f"stride{stride}": Layer(1.0, stride) for stride in _SEARCHED_STRIDES}


class Tokens(Network):
    """A vision transformer. No block runs past the last that is asked for."""

    @property
    def stride(self) -> int:
        return self.patch

    def searched_layers(self) -> dict[str, Layer]:
        layers = [Layer(twelfths / 12, self.patch) for twelfths in _SEARCHED_TWELFTHS]
        return {f"block{1 + layer.block(len(self.blocks))}": layer for layer in layers}

    @property
    def blocks(self) -> Sequence[nn.Module]:
        raise NotImplementedError

    def norm(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError
