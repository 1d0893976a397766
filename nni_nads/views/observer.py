"""From a batch of items to each view's examples, with one pass of the backbone."""

import math
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from .. import hardware
from ..backbones.backbone import Backbone, BackboneSpec
from ..data.reading import Reading
from ..data.source import Shape
from ..settings import Precision
from . import StoredView

Examples = dict[str, Any]  # by the view's name: a tensor, or a photo's `Looks`


class InputSpec(BaseModel):
    """How an item becomes the views that flows are fitted to."""

    shape: Shape  # items are read at this shape
    views: dict[str, StoredView]  # by the name that files and metrics go by
    backbone: BackboneSpec | None = None
    precision: Precision = "float32"
    reading: Reading = Reading()

    @property
    def batch_size(self) -> int:
        """About a quarter of a million values, which keeps a batch's activations small."""
        return max(4, min(256, 2**18 // math.prod(self.shape)))

    def load_backbone(self) -> Backbone:
        assert self.backbone is not None
        precision = hardware.native_precision(self.precision)
        return Backbone.as_recorded(self.backbone, precision=precision, device=hardware.device())


class Observer(nn.Module):
    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.views = spec.views
        self.backbone = spec.load_backbone() if spec.backbone else None

    def forward(self, items: Tensor) -> Examples:
        layers = {name: view.layer for name, view in self.views.items() if view.uses_backbone}
        features = self.backbone(items, list(layers.values())) if self.backbone and layers else []
        inputs = dict(zip(layers, features, strict=True))
        return {name: view.extract(inputs.get(name, items)) for name, view in self.views.items()}
