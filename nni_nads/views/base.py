"""What every view is: a way from items to the tensors that a flow is fitted to."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .. import presets
from ..backbones.backbone import Backbone
from ..backbones.network import Layer
from ..data.source import Shape
from ..errors import NadsError
from ..flow.base import Form
from ..flow.features import smoothing_noise
from ..flow.quantisation import bits_per_dimension
from ..parts import Part
from ..settings import Settings

Noise = Callable[[Tensor, torch.Generator], Tensor]


class Scene(NamedTuple):
    """What a view knows when it chooses its parameters."""

    settings: Settings
    native: Shape  # of the items as they lie
    shape: Shape  # at which they are read
    backbone: Backbone | None

    def blank(self) -> Tensor:
        """A batch of one item."""
        return torch.zeros(1, *self.shape, dtype=torch.uint8 if self.shape[1:] else torch.float32)


class View(Part):
    """Subclass `MapView` or `VectorView`, and define `extract`. A detector stores the fields."""

    shape: Shape = ()  # of one example; `plan` fills it in

    form: ClassVar[Form]
    recipes: ClassVar[presets.Recipes]
    dtype: ClassVar[str] = "float32"  # in the run's cache
    uses_backbone: ClassVar[bool] = False
    overfits: ClassVar[bool] = True  # a flow over features starts near its best, so it stops early

    def extract(self, items: Tensor) -> Tensor:
        """From uint8 images (n, C, H, W) or float32 rows (n, D) to examples (n, *shape).

        A view that `uses_backbone` gets the features of its `layer` instead.
        """
        raise NotImplementedError

    @classmethod
    def plan(cls, scene: Scene) -> Self:
        """The view, with its parameters chosen for this data."""
        shape = tuple(cls().extract(scene.blank()).shape[1:])
        if len(shape) != (1 if cls.form == "vector" else 3):
            raise NadsError(
                f"{cls.__name__} gives examples of shape {shape}. Those of a MapView are "
                "(channels, height, width), and those of a VectorView are (length,)."
            )
        return cls(shape=shape)

    @property
    def layer(self) -> Layer | None:
        """The backbone's map that `extract` gets. None stands for its vector."""
        return None

    @property
    def default_scores(self) -> tuple[str, ...]:
        """Its part in the `default` score."""
        raise NotImplementedError

    def recipe_limits(self) -> dict[str, int]:
        """Upper limits that its shape puts on the preset's values."""
        return {}

    def continuous(self, examples: Tensor, uniform: Tensor) -> Tensor:
        """As a flow scores them, given noise from 0 to 1."""
        return examples.float()

    def training_noise(self, sample: Callable[[], Tensor]) -> Noise:
        """What makes a batch of examples one to train on."""
        deviation = smoothing_noise(sample()).view(-1, *[1] * (len(self.shape) - 1))
        return partial(_smoothed, deviation)

    def bits_per_dim(self, log_density: float) -> float:
        return bits_per_dimension(log_density, math.prod(self.shape), bits=0)

    def embed(self, examples: Tensor) -> Tensor:
        """The vectors by which the nearest normal items are found."""
        raise NotImplementedError


class VectorView(View):
    """One vector for the whole item."""

    form = "vector"
    recipes = presets.VECTOR

    @property
    def default_scores(self) -> tuple[str, ...]:
        return ("likelihood",)

    def embed(self, examples: Tensor) -> Tensor:
        return examples.float()


class MapView(View):
    """A grid of vectors that covers the whole image evenly, and so gives a heat map."""

    form: ClassVar[Form] = "map"
    recipes = presets.MAP

    @property
    def default_scores(self) -> tuple[str, ...]:
        return ("local",)

    def embed(self, examples: Tensor) -> Tensor:
        return examples.float().mean((2, 3))


def _smoothed(deviation: Tensor, x: Tensor, generator: torch.Generator) -> Tensor:
    return x + deviation * torch.randn(x.shape, generator=generator)
