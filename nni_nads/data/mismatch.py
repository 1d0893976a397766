"""Images of another bit depth or colour than the good ones, whose scores would mean nothing.

A frame that is merely dark or blank is none of these: it is scored.
"""

from collections.abc import Iterable

import numpy as np

from ..errors import NadsError
from .reading import FOURTEEN_BITS, Levels, Reading, is_grey

_DARK = 32  # grey levels; an 8-bit image that stays below is dark however it is read
_FLAT = 16  # grey levels that a picture must span
_CLIPPED = 0.02  # the share of an 8-bit picture that may lie beyond a learned range
_NOISE = 128  # the deviation, in 16 bits, of a frame with the lens covered


def may_misread(dtype: np.dtype, reading: Reading) -> bool:
    """Whether images of this type need `depth_error` at all."""
    if reading.levels is None:
        return dtype.str[1:] == "u2" and reading.dark_below > 0
    return dtype == np.uint8 or (dtype.kind == "f" and reading.levels.high > 255)


def depth_error(image: np.ndarray, reading: Reading) -> str | None:
    """Why `reading` would lose the picture in this image `(H, W, C)`, if it would."""
    image = image[..., :3]
    if not may_misread(image.dtype, reading):
        return None
    if reading.levels is not None:
        return _too_shallow(image, reading.levels)
    if not _is_faint(image, reading.dark_below) or _is_widened(image) or _is_noise(image):
        return None
    return (
        f"The image has 16 bits, but its values reach only from {image.min():,} to "
        f"{image.max():,}, as 12-bit or thermal data does, so this detector would see it nearly "
        "black or blank. Scale it to 8 bits as the good images were, or fit on images like it."
    )


def fills_16_bits(images: Iterable[np.ndarray]) -> bool:
    """If any does, a faint frame among them really is dark."""
    deep = (image[..., :3] for image in images if image.dtype.str[1:] == "u2")
    return any(not _is_faint(image, FOURTEEN_BITS) for image in deep)


def check_colour(photo: np.ndarray, reading: Reading) -> np.ndarray:
    """For the search for defects alone: among images of many things, a grey one is just unusual."""
    needs_colour = reading.colour and reading.region is None  # it may all lie outside a region
    if needs_colour and is_grey(photo) and photo.max() >= _DARK and np.ptp(photo):
        raise NadsError(
            "The photo is grey, and this detector was fitted on colour photos. Give it in colour, "
            "or fit on grey photos."
        )
    return photo


def _too_shallow(image: np.ndarray, levels: Levels) -> str | None:
    white = 255 if image.dtype == np.uint8 else 1
    if image.min() < 0 or not _DARK / 255 <= image.max() / white <= 1:
        return None
    seen = levels.to_uint8(image)
    is_clipped = (seen == 255) | ((seen == 0) & (image > 0))
    if is_clipped.mean() <= _CLIPPED and np.ptp(seen) >= _FLAT:
        return None
    return (
        f"The image has {'8 bits' if white > 1 else 'values from 0 to 1'}, and this detector was "
        f"fitted on deeper pixels, which it reads from {levels.low:.6g} to {levels.high:.6g}. Give "
        "the raw values as the good images had them, or fit on images like it."
    )


def _is_faint(image: np.ndarray, dark_below: int) -> bool:
    return image.max() < dark_below or np.ptp(image) < dark_below / _FLAT


def _is_widened(image: np.ndarray) -> bool:
    """Fewer bits that were shifted or stretched to fill the 16."""
    return not (image % 16).any() or not (image % 257).any()


def _is_noise(image: np.ndarray) -> bool:
    """Faint, and with neighbours no more alike than any two pixels."""
    values = image[..., 0].astype(np.float32)
    steps = [np.diff(values, axis=axis).var() for axis in (0, 1) if values.shape[axis] > 1]
    return values.std() < _NOISE and max(steps, default=0) >= values.var()
