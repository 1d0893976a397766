"""timm's and transformers' image models behind one contract: pixels in, vector and map out."""

import inspect
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..errors import NadsError
from ..files import read_json
from .hub import is_timm

__all__ = ["Trunk", "load_trunk"]

MAP_STRIDE = 16
MAP_DEPTH = 5 / 12  # of a transformer's blocks: later ones know the object, but not its surface
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TIMM_TOKEN_FAMILIES = ("vision_transformer", "deit", "eva")  # those that take any image size


class Trunk(nn.Module):
    """Maps normalised images `(n, 3, H, W)` to a vector `(n, D)` and a map `(n, C, h, w)`."""

    def __init__(
        self, model: Any, mean: Sequence[float], std: Sequence[float], patch: int = 1
    ) -> None:
        super().__init__()
        self.model, self.mean, self.std, self.patch = model, mean, std, patch

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The nearest size of which the model sees every pixel."""
        patch = self.patch
        return max(1, round(height / patch)) * patch, max(1, round(width / patch)) * patch

    def from_tokens(self, tokens: Tensor, middle: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """The last class token (the mean token where there is none), and the middle's patches."""
        h, w = images.shape[2] // self.patch, images.shape[3] // self.patch
        if tokens.shape[1] < h * w:
            raise NadsError(f"{type(self.model).__name__} does not give a token for each patch.")
        vector = tokens[:, 0] if tokens.shape[1] > h * w else tokens.mean(1)
        return vector, middle[:, -h * w :].transpose(1, 2).unflatten(2, (h, w))

    def from_stages(self, stages: Sequence[Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled last stage, and the deepest stage whose stride is nearest to 16."""
        wanted = math.ceil(images.shape[3] / MAP_STRIDE)
        # On tiny images several strides give one width, and the shallowest is the right one.
        order = stages if wanted == 1 else stages[::-1]
        nearest = min(order, key=lambda stage: abs(math.log(stage.shape[3] / wanted)))
        return stages[-1].float().mean((2, 3)), nearest


class TimmTokens(Trunk):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        block = math.ceil(MAP_DEPTH * len(self.model.blocks)) - 1
        tokens, (middle,) = self.model.forward_intermediates(
            images, indices=[block], norm=True, output_fmt="NLC"
        )
        return self.from_tokens(tokens, middle, images)


class TimmStages(Trunk):
    def input_size(self, height: int, width: int) -> tuple[int, int]:
        config = self.model.pretrained_cfg
        return tuple(config["input_size"][1:]) if config["fixed_input_size"] else (height, width)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        stages = self.model(images)
        if getattr(self.model, "output_fmt", None) == "NHWC":
            stages = [stage.permute(0, 3, 1, 2) for stage in stages]
        return self.from_stages(stages, images)


class TransformersTokens(Trunk):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        asks = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        options = {"interpolate_pos_encoding": True} if asks else {}
        output = self.model(images, output_hidden_states=True, **options)
        middle = output.hidden_states[math.ceil(MAP_DEPTH * (len(output.hidden_states) - 1))]
        final_norm = getattr(self.model, "layernorm", nn.Identity())
        return self.from_tokens(output.last_hidden_state, final_norm(middle), images)


class TransformersStages(Trunk):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(images, output_hidden_states=True)
        return self.from_stages(output.get("reshaped_hidden_states", output.hidden_states), images)


def load_trunk(folder: Path) -> Trunk:
    return _load_timm(folder) if is_timm(folder) else _load_transformers(folder)


def _load_timm(folder: Path) -> Trunk:
    import timm

    architecture = read_json(folder / "config.json")["architecture"]
    create: Any = partial(timm.create_model, f"local-dir:{folder}", pretrained=True)
    if timm.models.is_model_in_modules(architecture, TIMM_TOKEN_FAMILIES):
        model = create(dynamic_img_size=True)
        config = model.pretrained_cfg
        return TimmTokens(model, config["mean"], config["std"], model.patch_embed.patch_size[0])
    # Load it whole first: with `features_only`, timm leaves missing weights random, in silence.
    config = create().pretrained_cfg
    with _quiet_timm():
        return TimmStages(create(features_only=True), config["mean"], config["std"])


def _load_transformers(folder: Path) -> Trunk:
    import transformers

    with _quiet_transformers():
        model, loading = transformers.AutoModel.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    # A classifier's checkpoint has no pooler, and no feature passes through one.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise NadsError(f"its weights lack {missing[0]}")
    if model.main_input_name != "pixel_values":
        raise NadsError(f"{type(model).__name__} is not a model of images alone")

    preprocessor = folder / "preprocessor_config.json"
    settings = read_json(preprocessor) if preprocessor.is_file() else {}
    mean, std = settings.get("image_mean", IMAGENET_MEAN), settings.get("image_std", IMAGENET_STD)
    if hasattr(model.config, "patch_size") and not hasattr(model.config, "depths"):
        return TransformersTokens(model, mean, std, model.config.patch_size)
    return TransformersStages(model, mean, std)


@contextmanager
def _quiet_timm() -> Iterator[None]:
    """Hide the warning on a classifier's unused head."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide the progress bar, and the report on a classifier's unused head."""
    from transformers.utils import logging as output

    verbosity, had_bars = output.get_verbosity(), output.is_progress_bar_enabled()
    output.set_verbosity_error()
    output.disable_progress_bar()
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        if had_bars:
            output.enable_progress_bar()
