"""What a detector learns of its data's numbers, so that none of their precision is wasted."""

from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel, FiniteFloat

_TAIL = 0.001  # the share of pixels at each end that may be dead or hot
_HEADROOM = 0.25  # of the range, on each side: a defect may be brighter or darker than all else
_PIXELS_AN_IMAGE = 65_536
_FAR_FROM_ZERO = 1000  # deviations, past which float32 keeps too few digits of a column's changes


class Levels(BaseModel, frozen=True):
    """The values that become black and white."""

    low: FiniteFloat
    high: FiniteFloat
    full: float | None  # what the whole range of the data's type was, if it had one

    def to_uint8(self, images: np.ndarray) -> np.ndarray:
        values: np.ndarray = images.astype(np.float32 if images.itemsize < 4 else np.float64)
        if self.full and images.dtype.kind in "bu" and images.itemsize <= 2:
            values *= self.full / _full_of(images.dtype)
        scaled = (values - self.low) * (255 / (self.high - self.low))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)


class Reading(BaseModel, frozen=True):
    levels: Levels | None = None  # else the type of the pixels says their range
    offsets: tuple[FiniteFloat, ...] | None = None  # taken off each row before it becomes float32
    columns: tuple[str, ...] | None = None  # a data frame's names
    region: str | None = None  # the part of each picture that counts; see `packed_region`


def learned_levels(images: Iterable[np.ndarray]) -> Levels | None:
    """Of images `(H, W, C)`. None where 8 bits of their type's range serve about as well."""
    rng, parts, fulls = np.random.default_rng(0), [], []
    for image in images:
        if image.dtype.itemsize > 1 or image.dtype.kind == "i":
            values = image[..., :3].ravel()
            if len(values) > _PIXELS_AN_IMAGE:
                values = values[rng.integers(len(values), size=_PIXELS_AN_IMAGE)]
            parts.append(values[np.isfinite(values)].astype(np.float64))
            fulls.append(_full_of(image.dtype) if image.dtype.str[1:] == "u2" else 0)
    if not parts or not len(values := np.concatenate(parts)):
        return None

    least, most = values.min(), values.max()
    is_fraction = least > -1e-3 and most < 1 + 1e-3
    full = max(fulls) or (1.0 if is_fraction else None)
    is_bytes = least >= 0 and most <= 255 and (values == values.round()).all()
    if _is_8_bits(values, full) if full else is_bytes:
        return None
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
    low, high = (low, high) if low < high else (least, max(most, least + 1))
    margin = _HEADROOM * (high - low)
    if full and high - low + 2 * margin > full / 2:
        return None
    return Levels(low=low - margin, high=high + margin, full=full)


def learned_offsets(rows: np.ndarray) -> tuple[float, ...] | None:
    rows = rows[np.isfinite(rows).all(1)].astype(np.float64)
    if not len(rows):
        return None
    centre, spread = np.median(rows, axis=0), rows.std(0)
    is_far = (spread > 1e-13 * np.abs(centre)) & (np.abs(centre) > _FAR_FROM_ZERO * spread)
    return tuple(np.where(is_far, centre, 0).tolist()) if is_far.any() else None


def _full_of(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else np.iinfo(dtype).max


def _is_8_bits(values: np.ndarray, full: float) -> bool:
    """Whether these are 8-bit pixels that were only saved in a wider type."""
    steps = (full / 255, (full + 1) / 256) if full > 1 else (1 / 255,)
    return any(np.abs(values / step - np.rint(values / step)).max() < 1e-3 for step in steps)
