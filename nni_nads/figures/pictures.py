"""Heat-map overlays, and encoding images and plots as PNG, PDF or data URLs."""

import base64
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFilter
from torch import Tensor

from ..data.pixels import as_pil

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# One scale for all pictures: heat as a share of its threshold, and the tint of that. A good photo
# comes near the threshold, so the tint starts only there.
SCALE = (0.8, 1.0, 1.5, 2.0)
TINTS = ((255, 235, 60, 0), (255, 200, 0, 120), (255, 90, 0, 150), (220, 0, 30, 165))
OUTLINE = (0, 225, 255)


def as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())


def overlay(photo: np.ndarray, heat: np.ndarray, mask: np.ndarray) -> Image.Image:
    """Tint a uint8 `photo` by `heat`, in multiples of its threshold, and outline `mask` on it."""
    tint = [np.interp(heat, SCALE, band).astype(np.uint8) for band in zip(*TINTS, strict=True)]
    picture = Image.alpha_composite(as_pil(photo).convert("RGBA"), as_pil(np.dstack(tint)))
    if mask.any():
        inside = Image.fromarray(mask.astype(np.uint8) * 255)
        near = np.asarray(inside.filter(ImageFilter.BoxBlur(1 + max(mask.shape) // 600))) > 0
        picture.paste(OUTLINE, mask=Image.fromarray(near & ~mask))
    return picture.convert("RGB")


def png(picture: "Image.Image | Figure") -> bytes:
    content = io.BytesIO()
    if isinstance(picture, Image.Image):
        picture.save(content, format="png")
    else:
        picture.savefig(content, format="png", dpi=130, metadata={"Software": None})
    return content.getvalue()


def pdf(figure: "Figure") -> bytes:
    from matplotlib import rc_context

    content = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # many publishers refuse the default, Type 3
        figure.savefig(content, format="pdf", metadata={"CreationDate": None})
    return content.getvalue()


def data_url(picture: "bytes | Image.Image | Figure") -> str:
    content = picture if isinstance(picture, bytes) else png(picture)
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
