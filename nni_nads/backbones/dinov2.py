"""DINOv2, the default backbone, straight from its weights.

It gives the features that transformers does, without the seconds that importing it takes.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from .engine import run_blocks
from .network import Layer, Tokens
from .preprocessing import Preprocessing

_TAKEN = {"model_type": "dinov2", "hidden_act": "gelu", "use_swiglu_ffn": False, "qkv_bias": True}
_PATCH_WEIGHT = "embeddings.patch_embeddings.projection.weight"


def load_dinov2(
    folder: Path, config: Mapping[str, Any], preprocessing: Preprocessing
) -> "Dinov2 | None":
    """None for any other model, and for weights that are not laid out as the published ones."""
    path = folder / "model.safetensors"
    if any(config.get(key) != value for key, value in _TAKEN.items()) or not path.is_file():
        return None
    try:
        return Dinov2({k: v.float() for k, v in load_file(path).items()}, config, preprocessing)
    except KeyError:
        return None


class _Affine(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _Block(nn.Module):
    """Its norms' gains and its layer scales are folded into the matrices beside them."""

    def __init__(self, weights: Mapping[str, Tensor], prefix: str, heads: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(len(weights[f"{prefix}norm1.bias"]), eps, elementwise_affine=False)

        def joined(names: Sequence[str], kind: str) -> Tensor:
            return torch.cat([weights[f"{prefix}{name}.{kind}"] for name in names])

        def after(norm: str, *names: str) -> _Affine:
            weight, bias = joined(names, "weight"), joined(names, "bias")
            gain, shift = joined([norm], "weight"), joined([norm], "bias")
            return _Affine(weight * gain, bias + weight @ shift)

        def before(scale: str, name: str) -> _Affine:
            gain = joined([scale], "lambda1")
            return _Affine(gain[:, None] * joined([name], "weight"), gain * joined([name], "bias"))

        self.ask = after("norm1", *(f"attention.attention.{k}" for k in ("query", "key", "value")))
        self.answer = before("layer_scale1", "attention.output.dense")
        self.widen, self.narrow = after("norm2", "mlp.fc1"), before("layer_scale2", "mlp.fc2")

    def forward(self, x: Tensor) -> Tensor:
        asked = self.ask(self.norm(x))
        query, key, value = asked.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        found = F.scaled_dot_product_attention(query, key, value)
        x = x + self.answer(found.transpose(1, 2).flatten(2))
        return x + self.narrow(F.gelu(self.widen(self.norm(x))))


class Dinov2(Tokens):
    first: Tensor  # the class token, at its place
    places: Tensor  # (1, channels, side, side)
    int8 = False  # whether the blocks' matrix products are

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: Mapping[str, Any],
        preprocessing: Preprocessing,
    ) -> None:
        heads, eps = config["num_attention_heads"], config["layer_norm_eps"]
        prefixes = (f"encoder.layer.{k}." for k in range(config["num_hidden_layers"]))
        blocks = nn.ModuleList(_Block(weights, prefix, heads, eps) for prefix in prefixes)
        super().__init__(blocks, preprocessing, config["patch_size"])
        self.eps = eps
        self.embed = _Affine(weights[_PATCH_WEIGHT], weights[_PATCH_WEIGHT[:-6] + "bias"])
        self.last_norm = _Affine(weights["layernorm.weight"], weights["layernorm.bias"])
        places = weights["embeddings.position_embeddings"]
        side = round((places.shape[1] - 1) ** 0.5)
        self.register_buffer("first", weights["embeddings.cls_token"] + places[:, :1])
        self.register_buffer("places", places[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2))

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.model

    def norm(self, tokens: Tensor) -> Tensor:
        gain, shift = self.last_norm.weight, self.last_norm.bias
        return F.layer_norm(tokens, gain.shape, gain, shift, self.eps)

    def forward(self, images: Tensor, layers: Sequence[Layer | None]) -> list[Tensor]:
        patches = F.conv2d(images, self.embed.weight, self.embed.bias, self.patch)
        grid = patches.shape[2:]
        places = F.interpolate(self.places.float(), grid, mode="bicubic").to(patches.dtype)
        x = (patches + places).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], dim=1)

        count = len(self.blocks)
        depths = [layer.block(count) if layer else count - 1 for layer in layers]
        wanted = sorted(set(depths))
        outputs = dict(zip(wanted, map(self.norm, self._after(x, wanted)), strict=True))
        return [
            outputs[k][:, 1:].transpose(1, 2).unflatten(2, grid) if layer else outputs[k][:, 0]
            for k, layer in zip(depths, layers, strict=True)
        ]

    def _after(self, x: Tensor, depths: Sequence[int]) -> list[Tensor]:
        is_for_engine = self.int8 or (x.is_cpu and x.dtype == torch.float32)
        if is_for_engine and not torch.compiler.is_compiling() and len(x):
            return [own.to(x) for own in run_blocks(self.blocks, x.cpu(), depths, self.int8)]
        outputs = [x := self.blocks[k](x) for k in range(1 + depths[-1])]
        return [outputs[k] for k in depths]
