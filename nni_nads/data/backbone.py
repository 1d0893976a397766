"""A frozen pretrained network that turns images into features."""

import hashlib
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from ..errors import NadsError
from .hub import model_folder
from .trunks import Trunk, load_trunk

__all__ = ["Backbone"]


class Backbone(nn.Module):
    """Features of whole images: one vector for each, and one map.

    A vision transformer gives its last class token and the patch tokens of a middle block.
    A network of stages gives its pooled last stage and its stage of stride 16.

    Arguments:
        name: `dinov2-small`, `resnet18`, a timm name, a hub name or a local folder.
        bfloat16: Compute in bfloat16. The features are float32 either way.
        device: Where the network runs and its features arrive.

    Attributes:
        digest: SHA-256 of the stored weights as float32, whatever the precision and the device.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, *, bfloat16: bool = False, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.name = name
        self.dtype = torch.bfloat16 if bfloat16 else torch.float32
        try:
            folder = model_folder(name)
            self.trunk = _load(name, folder).to(self.dtype)
        except ImportError as error:
            raise NadsError(
                f"The backbone {name} needs the extra `features`: "
                f'pip install "nni-nads[features]" ({error}).'
            ) from error
        self.digest = _digest(folder)
        self.register_buffer("mean", 255 * torch.tensor(self.trunk.mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(self.trunk.std).view(-1, 1, 1))
        self.requires_grad_(False).eval().to(device)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 `(n, 1 or 3, H, W)` to a vector `(n, D)` and a map `(n, C, h, w)`."""
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
            raise NadsError(
                "A backbone takes uint8 images of shape (n, 1 or 3, height, width), "
                f"not {images.dtype} of shape {tuple(images.shape)}."
            )
        x = (images.to(self.mean.device).expand(-1, 3, -1, -1) - self.mean) / self.std
        size = self.trunk.input_size(*x.shape[2:])
        if size != x.shape[2:]:
            x = functional.interpolate(x, size, mode="bicubic", antialias=True)
        try:
            vector, feature_map = self.trunk(x.to(self.dtype, memory_format=torch.channels_last))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:  # some models take only certain sizes
            raise NadsError(
                f"The backbone {self.name} failed on images of {size[0]}x{size[1]}: {error}"
            ) from error
        return vector.float().contiguous(), feature_map.float().contiguous()

    def train(self, mode: bool = True) -> "Backbone":
        """Stay in evaluation mode, even inside a module that trains."""
        return super().train(False)


def _load(name: str, folder: Path) -> Trunk:
    try:
        with torch.random.fork_rng(devices=[]):  # building a model draws its initial weights
            return load_trunk(folder)
    except ImportError:
        raise
    except Exception as error:  # neither library has an error type for a model it cannot load
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise NadsError(f"Cannot load the backbone {name}: {cause}.") from error


def _digest(folder: Path) -> str:
    # Hash what is stored, since the libraries rename and fuse weights from version to version.
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, framework="pt") as weights:
            for key in sorted(weights.keys()):
                digest.update(key.encode())
                digest.update(weights.get_tensor(key).float().numpy().tobytes())
    return digest.hexdigest()
