"""The paper's search space, over pixels."""

from collections.abc import Sequence
from typing import Any

from nni.nas.nn.pytorch import ModelSpace

from nni_nads.flow import Glow, PlainGlow

from .choices import layer_choice


class GlowSpace(Glow, ModelSpace):
    """A `Glow` in which each edge of each coupling cell is a choice among nine operations.

    >>> space = GlowSpace((1, 28, 28), levels=2, depth=4, width=32)
    >>> len(space.simplify())
    40
    """

    def __init__(self, shape: Sequence[int], **sizes: Any) -> None:
        super().__init__(shape, choose=layer_choice, **sizes)


class PlainGlowSpace(PlainGlow, ModelSpace):
    """A space of one architecture: Glow as published."""

    def __init__(self, shape: Sequence[int], **sizes: Any) -> None:
        super().__init__(shape, choose=layer_choice, **sizes)
