"""The base class of extractors, which turn images or rows into features."""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.network import Layer
from ..common.parts import Part
from ..data.source import Shape
from ..errors import NadsError
from ..flow.base import Form
from ..settings import Settings


class Preview(NamedTuple):
    """The settings, input shapes and backbone of a run, by which an extractor is configured."""

    settings: Settings
    native: Shape  # of the items as they are stored
    shape: Shape  # to which they are resized
    backbone: Backbone | None


class Extractor(Part):
    """The base class of feature extractors. A subclass defines `extract`, and `fit` if it learns.

    Declare parameters as pydantic fields, which a detector stores. docs/extending.md shows how to
    install an extractor.

    Example:
        >>> import torch
        >>> class Centred(Extractor):
        ...     mean: float = 0.0
        ...
        ...     def fit(self, normal):
        ...         return self.model_copy(update={"mean": normal.float().mean().item()})
        ...
        ...     def extract(self, items):
        ...         return items.float() - self.mean
        >>> images = torch.full((2, 3, 8, 8), 100, dtype=torch.uint8)
    """

    shape: Shape = ()  # of one item's features; `plan` fills it in

    dtype: ClassVar[str] = "float32"  # in the run's cache
    uses_backbone: ClassVar[bool] = False

    def extract(self, items: Tensor) -> Tensor:
        """Compute the features of a batch of items.

        Args:
            items: uint8 images of shape (n, C, H, W), or float32 rows of shape (n, D). An extractor
                that sets `uses_backbone` receives the features of its `layer` instead.

        Returns:
            A grid of shape (n, channels, h, w) that covers the image evenly, or vectors of shape
            (n, length).

        Example:
            >>> Centred().extract(images).shape
            torch.Size([2, 3, 8, 8])
        """
        raise NotImplementedError

    @classmethod
    def plan(cls, preview: Preview, **fields: Any) -> Self:
        """Build the extractor for a run, and find the shape of its features on a blank item."""
        self, dtype = cls(**fields), torch.uint8 if preview.shape[1:] else torch.float32
        items = torch.zeros(1, *preview.shape, dtype=dtype)
        try:
            if cls.uses_backbone and preview.backbone:
                (items,) = preview.backbone(items, [self.layer])
            shape = tuple(self.extract(items).shape[1:])
        except (IndexError, RuntimeError) as error:
            raise NadsError(
                f"The extractor {cls.__name__} fails on items of shape {preview.shape}: {error}"
            ) from error
        if len(shape) not in (1, 3):
            raise NadsError(
                f"The extractor {cls.__name__} gives each item features of shape {shape}, and not "
                "(channels, height, width) or (length,)."
            )
        return self.model_copy(update={"shape": shape})

    def fit(self, normal: Tensor) -> Self:
        """Learn the extractor's fields from normal items. The base class learns nothing.

        Args:
            normal: Training items, shaped as for `extract`.

        Returns:
            A copy with the learned fields, since an extractor is immutable.

        Example:
            >>> Centred().fit(images).mean
            100.0
        """
        return self

    @property
    def layer(self) -> Layer | None:
        """The backbone layer whose features `extract` receives, or None for the image embedding."""
        return None

    @property
    def form(self) -> Form:
        return "vector" if len(self.shape) == 1 else "map"

    @property
    def bytes_a_position(self) -> int:
        return self.shape[0] * np.dtype(self.dtype).itemsize

    @property
    def positions_a_patch(self) -> int:
        """The positions kept along each side of a backbone patch, when a photo's grid is pooled."""
        return 1

    @property
    def bit_depth(self) -> int:
        """The bit depth of integer features, which a flow must dequantise; 0 for real values."""
        return 0

    @property
    def default_scores(self) -> tuple[str, ...]:
        """The names of the scores that flows on these features contribute to the `default` score.

        Example:
            >>> Centred(shape=(3, 8, 8)).default_scores, Centred(shape=(16,)).default_scores
            (('local',), ('likelihood',))
        """
        return ("likelihood",) if self.form == "vector" else ("local",)

    def pooled(self, grid: Tensor, side: int) -> Tensor:
        """Average each square of `side` positions, where a grid is finer than a photo's patches."""
        return F.avg_pool2d(grid, side)

    def embed(self, grid: Tensor) -> Tensor:
        """Pool a feature grid to one vector an item, for finding the nearest normal items."""
        return grid.float().mean((2, 3))


def as_grid(features: Tensor) -> Tensor:
    """Reshape vectors (n, length) to grids of one position, and return grids unchanged."""
    return features[..., None, None] if features.ndim == 2 else features
