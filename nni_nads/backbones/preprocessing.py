"""What a transformers model's image processor does to the values of pixels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_USUAL: dict[str, Any] = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": (0.485, 0.456, 0.406),  # ImageNet's
    "image_std": (0.229, 0.224, 0.225),
}
# What these processors do where their file does not say, as the published ones do not.
_OF_FAMILY: dict[str, dict[str, Any]] = {
    "mobilevit": {"do_normalize": False, "do_flip_channel_order": True},
    "efficientnet": {"include_top": True},
}


class Preprocessing(NamedTuple):
    """`(x - mean) / std` of RGB from 0 to 1, and then perhaps the channels in reverse."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False


def preprocessing_of(settings: Mapping[str, Any], model_type: str = "") -> Preprocessing:
    """From preprocessor_config.json. Each of its steps is affine, so together they are one."""
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    family = (v for k, v in _OF_FAMILY.items() if (kind or model_type).lower().startswith(k))
    own = _USUAL | next(family, {}) | {k: v for k, v in settings.items() if v is not None}

    scale = 255 * own["rescale_factor"] if own["do_rescale"] else 255
    offset = 1 if own["do_rescale"] and own.get("rescale_offset") else 0
    mean, std = (np.broadcast_to(own[key], 3) for key in ("image_mean", "image_std"))
    again = std if own.get("include_top") else 1  # EfficientNet divides twice
    if not own["do_normalize"]:
        mean, std = np.zeros(3), np.ones(3)
    return Preprocessing(
        tuple(((mean + offset) / scale).tolist()),
        tuple((std * again / scale).tolist()),
        bool(own.get("do_flip_channel_order")),
    )
