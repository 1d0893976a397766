"""From an image file or a PIL image to its upright pixels."""

from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import NadsError
from .pixels import MAX_PIXELS, check_size, to_uint8

__all__ = ["IMAGE_SUFFIXES", "decode", "decode_file", "pixels_of"]

READABLE = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".png", ".apng", ".webp", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"),
}
# Refused by name: Pillow would take many a camera's RAW file for a TIFF, and read its thumbnail.
UNREADABLE = {
    *(".heic", ".heif", ".hif", ".jxl", ".exr", ".hdr", ".dcm", ".psd", ".svg"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw"),
}
IMAGE_SUFFIXES = READABLE | UNREADABLE


def decode_file(path: Path) -> np.ndarray:
    if path.suffix.lower() in UNREADABLE:
        raise NadsError(f"{path.suffix} files are not supported; convert them to PNG or JPEG.")
    if not path.is_file():
        raise NadsError("The link is broken." if path.is_symlink() else "This is not a file.")
    if path.stat().st_size == 0:
        raise NadsError("The file is empty.")
    with path.open("rb") as file:
        return decode(file)


def decode(file: IO[bytes]) -> np.ndarray:
    try:
        with Image.open(file, formats=_formats()) as image:
            return pixels_of(image)
    except UnidentifiedImageError:
        raise NadsError("The file is damaged, or not an image of a supported format.") from None
    except Image.DecompressionBombError:
        raise NadsError(f"The image is over the limit of {MAX_PIXELS:,} pixels.") from None


def pixels_of(image: Image.Image) -> np.ndarray:
    """uint8 `(H, W, C)`: grey, RGB or RGBA, turned as the EXIF orientation says."""
    check_size(image.height, image.width)
    # Pillow opens 16-bit PGM as 32-bit integers.
    dtype = np.uint16 if (image.format, image.mode) == ("PPM", "I") else None
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        return to_uint8(np.asarray(image, dtype))[..., None]
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


@cache
def _formats() -> list[str]:
    """Only these decoders see a user's file; Pillow's others include one that runs Ghostscript."""
    known = Image.registered_extensions()
    return [name for name in Image.ID if name in {known.get(suffix) for suffix in READABLE}]
