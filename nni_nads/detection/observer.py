"""From items to views: pixels, a vector, a feature map."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import hardware
from ..data import backbone
from ..errors import NadsError
from .spec import InputSpec, View


def load_backbone(name: str, precision: str) -> backbone.Backbone:
    bfloat16 = hardware.uses_bfloat16(precision)
    return backbone.Backbone(name, bfloat16=bfloat16, device=hardware.device())


class Observer(nn.Module):
    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = None
        if spec.backbone is not None:
            self.backbone = load_backbone(spec.backbone.name, spec.precision)
            if self.backbone.digest != spec.backbone.digest:
                raise NadsError(
                    f"The weights of {spec.backbone.name} are not the ones this detector was "
                    f"fitted with (SHA-256 {spec.backbone.digest[:12]}, now "
                    f"{self.backbone.digest[:12]}). Restore them, or fit again."
                )

    @property
    def batch_size(self) -> int:
        """About a quarter of a million values, which keeps a batch's activations small."""
        return max(4, min(256, 2**18 // torch.Size(self.spec.shape).numel()))

    def forward(self, items: Tensor) -> dict[View, Tensor]:
        views: dict[View, Tensor] = {}
        if self.backbone is not None:
            vector, feature_map = self.backbone(items)
            _, height, width = self.spec.views["map"]
            feature_map = F.adaptive_avg_pool2d(feature_map, (height, width))
            views = {"vector": _equal_length(vector), "map": _equal_length(feature_map)}
        elif "vector" in self.spec.views:
            views["vector"] = items
        if "pixels" in self.spec.views:
            views["pixels"] = resized(items, self.spec.views["pixels"][1:])
        return views


def _equal_length(features: Tensor) -> Tensor:
    """A feature's direction says what is seen; its length says little."""
    return F.normalize(features, dim=1) * features.shape[1] ** 0.5


def resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    if images.shape[2:] == size:
        return images
    smooth = F.interpolate(images.float(), size, mode="bilinear", antialias=True)
    return smooth.round().to(torch.uint8)
