"""Images and figures as PNG."""

import base64
import io

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

_COLD, _HOT = 1.5, 5.0  # deviations above the usual


def as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())


def with_heat(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Tint what is unlikely. A usual image stays untinted, and the peak always stands out."""
    level = np.clip((heat - _COLD) / (max(_HOT, heat.max()) - _COLD), 0, 1)
    tint = colormaps["autumn"](level, alpha=0.85 * np.sqrt(level), bytes=True)
    grey = image.convert("L").convert("RGBA")
    return Image.alpha_composite(grey, Image.fromarray(tint).resize(image.size)).convert("RGB")


def png(picture: Image.Image | Figure) -> bytes:
    content = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(content, format="png", dpi=130, metadata={"Software": None})
    else:
        picture.save(content, format="png")
    return content.getvalue()


def data_url(picture: Image.Image | Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(png(picture)).decode()
