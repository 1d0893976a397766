"""How raw values are converted for a detector. It is learned from the training data, and stored."""

from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel, FiniteFloat
from torch import Tensor

_TAIL = 0.001  # the share of pixels at each end that may be dead or hot
_STUCK = 0.05  # and the share that may sit at the very end: a blank line, or a mark for no data
# The share of the range that is added on each side, so that hot and cold spots are not clipped.
_HEADROOM = 0.5
_COLOURFUL = 1 / 32  # the mean gap between a pixel's channels, as a share of the image's range
FOURTEEN_BITS = 2**14  # the most that sensors leave unscaled in a 16-bit file
_PIXELS_AN_IMAGE = 65_536
_FAR_FROM_ZERO = 1000  # deviations, past which float32 keeps too few digits of a column's changes
_FEWEST_LEVELS = 20  # different values; a column with fewer holds codes or small counts
_LEAST_GAIN = 0.2  # nats a value, by which a column's logarithm must be nearer to a normal law


class Levels(BaseModel, frozen=True):
    """The range of raw pixel values that is mapped to 0..255, for images of more than 8 bits."""

    low: FiniteFloat
    high: FiniteFloat
    full: float | None  # the largest value of the training images' dtype, if it had one

    def to_uint8(self, images: np.ndarray) -> np.ndarray:
        values: np.ndarray = images.astype(np.float32 if images.itemsize < 4 else np.float64)
        if self.full and images.dtype.kind in "bu" and images.itemsize <= 2:
            values *= self.full / _full_of(images.dtype)
        scaled = (values - self.low) * (255 / (self.high - self.low))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)


class Reading(BaseModel, frozen=True):
    """The conversion that a detector applies to every item that it reads."""

    levels: Levels | None = None  # None takes the range from the pixels' dtype
    offsets: tuple[FiniteFloat, ...] | None = None  # taken off each row before it becomes float32
    knees: tuple[FiniteFloat, ...] | None = None  # of each column; see `converted`
    columns: tuple[str, ...] | None = None  # the names in a table or a data frame
    region: str | None = None  # the part of each picture that counts; see `packed_region`
    grey: bool = False  # all normal images were grey, so new ones are converted to grey
    colour: bool = False  # all normal images were clearly in colour
    dark_below: int = 2**12  # a 16-bit picture that stays below is taken for one of fewer bits

    def converted(self, rows: Tensor) -> Tensor:
        """Return rows `(n, D)` as float32, less their offsets, and with skewed columns drawn in.

        A column with a knee k > 0 becomes asinh(x / k). That is a logarithm for values far above
        k, but it also takes zero and negative ones.
        """
        rows = (rows - rows.new_tensor(self.offsets) if self.offsets else rows).float()
        if self.knees is None:
            return rows
        knees = rows.new_tensor(self.knees)
        return (rows / knees.where(knees > 0, 1)).asinh().where(knees > 0, rows)


def learned_reading(images: Iterable[np.ndarray]) -> Reading:
    """Learn the range and colour of normal images `(H, W, C)`. The commonest bit depth decides."""
    rng, parts, grey, colour = np.random.default_rng(0), [], True, True
    for image in images:
        pixels = image[..., :3].reshape(-1, min(3, image.shape[2]))
        if len(pixels) > _PIXELS_AN_IMAGE:
            pixels = pixels[rng.integers(len(pixels), size=_PIXELS_AN_IMAGE)]
        if len(pixels := pixels[np.isfinite(pixels).all(1)]):
            parts.append(pixels.ravel())
            grey = grey and is_grey(image)
            values = pixels.astype(np.float64)
            colour &= bool(np.ptp(values, axis=1).mean() > _COLOURFUL * np.ptp(values))
    if not parts:
        return Reading()
    reading = Reading(grey=grey, colour=colour)
    deep = [part for part in parts if part.itemsize > 1 or part.dtype.kind == "i"]
    if 2 * len(deep) >= len(parts):
        values = np.concatenate(deep, dtype=np.float64)
        full = 65535 if any(part.dtype.str[1:] == "u2" for part in deep) else None
        if (levels := _learned_levels(values, full)) or (full and not _is_8_bits(values, full)):
            return reading.model_copy(update={"levels": levels, "dark_below": 0})
    # Good images that are dim are as dim in 16 bits.
    share = min(1, 4 / 3 * np.median([_brightest(part) for part in parts]))
    return reading.model_copy(update={"dark_below": round(FOURTEEN_BITS * share)})


def is_grey(image: np.ndarray) -> bool:
    """Tell whether an image `(H, W, C)` is grey, even if saved as RGB with a codec's rounding."""
    first, *others = np.moveaxis(image[..., :3], 2, 0)
    if image.dtype == np.uint8:
        return all(np.abs(first.astype(np.int16) - channel).max() <= 2 for channel in others)
    return all(np.array_equal(first, channel, equal_nan=True) for channel in others)


def _brightest(values: np.ndarray) -> float:
    """Return the largest pixel value as a share of its dtype's range."""
    most = float(values.max())
    if values.dtype.kind in "bu" and values.itemsize <= 2:
        return most / _full_of(values.dtype)
    return max(0, most) if most < 1 + 1e-3 else most / 255


def _learned_levels(values: np.ndarray, full: float | None) -> Levels | None:
    """Return the range that the values occupy, or None if their dtype's range serves as well."""
    least, most = values.min(), values.max()
    is_fraction = least > -1e-3 and most < 1 + 1e-3
    full = full or (1.0 if is_fraction else None)
    is_bytes = least >= 0 and most <= 255 and (values == values.round()).all()
    if _is_8_bits(values, full) if full else is_bytes:
        return None
    stuck = [end for end in (least, most) if (values == end).mean() < _STUCK]
    live = values[~np.isin(values, stuck)]
    low, high = np.quantile(live, [_TAIL, 1 - _TAIL])
    low, high = (low, high) if low < high else (least, max(most, least + 1))
    if full and high - low > full / 3:
        return None
    margin = _HEADROOM * (high - low)
    return Levels(low=low - margin, high=high + margin, full=full)


def learned_offsets(rows: np.ndarray) -> tuple[float, ...] | None:
    """Return the median of each column that is too far from zero for float32, and 0 for others.

    The result is None if no column is.
    """
    if not len(rows):
        return None
    centre, spread = np.median(rows, axis=0), rows.std(0)
    is_far = (spread > 1e-13 * np.abs(centre)) & (np.abs(centre) > _FAR_FROM_ZERO * spread)
    return tuple(np.where(is_far, centre, 0).tolist()) if is_far.any() else None


def learned_knees(rows: np.ndarray) -> tuple[float, ...] | None:
    """Return the knee of each column that is skewed, and 0 for others; or None if none is."""
    knees = [] if not len(rows) or have_one_unit(rows) else list(map(_knee, rows.T))
    return tuple(knees) if any(knees) else None


def have_one_unit(rows: np.ndarray) -> bool:
    """Tell whether most columns fill one and the same range to its ends, as pixels do."""
    at_ends = [(rows == end).sum(0) > 1 for end in (rows.min(), rows.max())]
    return bool(np.all(at_ends, axis=0).mean() > 0.5)


def _knee(column: np.ndarray) -> float:
    """Find by maximum likelihood the power of two k that makes asinh(x / k) most nearly normal."""
    x = column[column != 0]  # a pile of zeros would be likeliest with no knee at all
    if len(np.unique(x)) < _FEWEST_LEVELS:
        return 0.0
    # A column without zeros may get a plain logarithm, so that a value far too low stands out too.
    lowest = np.quantile(np.abs(x), 0.01) / (10 if len(x) == len(column) else 1)
    knees = 2 ** np.linspace(np.log2(lowest), np.log2(np.abs(x).max()), 16).round()[:, None]
    with np.errstate(all="ignore"):  # of values beyond float32, which are refused when read
        gains = np.log(x.std() / np.arcsinh(x / knees).std(1)) - np.log(np.hypot(x, knees)).mean(1)
    gains[~np.isfinite(gains)] = 0
    return knees[gains.argmax()].item() if gains.max() > _LEAST_GAIN else 0.0


def _full_of(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else np.iinfo(dtype).max


def _is_8_bits(values: np.ndarray, full: float) -> bool:
    """Tell whether these are 8-bit pixels that were only saved in a wider dtype."""
    steps = (full / 255, (full + 1) / 256) if full > 1 else (1 / 255,)
    return any(np.abs(values / step - np.rint(values / step)).max() < 1e-3 for step in steps)
