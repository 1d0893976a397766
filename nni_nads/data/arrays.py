"""Data held in one array, in memory or memory-mapped: rows of numbers, or images of one size."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..errors import NadsError
from .masks import confined
from .mismatch import depth_error, fills_16_bits, may_misread
from .pixels import channels_last, check_size, conform, greyed, needs_white, to_uint8, white_level
from .reading import Reading, learned_knees, learned_offsets, learned_reading
from .source import Loaded, Mapped, Shape, Source, check_image_shape, describe, spread

__all__ = ["as_array", "open_array"]

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 24
_SAMPLED_ROWS = 4096
_FEWEST_RISING = 20  # rows; fewer may be in order by chance


def as_array(data: Any) -> np.ndarray:
    """Convert a tensor, a data frame, nested lists or the like to a NumPy array of real numbers."""
    if isinstance(data, torch.Tensor):
        tensor = data.float() if data.dtype == torch.bfloat16 else data
        return tensor.numpy(force=True)
    try:
        if hasattr(data, "to_numpy") and np.asarray(data).dtype == object:
            return data.to_numpy(np.float64, na_value=np.nan)  # pandas.NA becomes NaN
        array = np.asarray(data)
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        cause = str(error)
        if hasattr(data, "select_dtypes"):
            texts = data.select_dtypes(exclude=["number", "bool"]).columns
            cause = f"leave out or convert the columns {', '.join(map(repr, texts))} ({cause})."
        raise NadsError(f"Cannot read this {type(data).__name__} as numbers: {cause}") from error
    if array.dtype.kind not in "biuf":
        cause = "Complex data not supported. " * (array.dtype.kind == "c")
        raise NadsError(f"{cause}The data must be real numbers, not {array.dtype}.")
    return array


def open_array(data: Any, labels: np.ndarray | None = None) -> Source:
    """Open rows `(n, D)` or images, whose channels may come first or last, as a `Source`."""
    array = as_array(data)
    if array.size == 0:
        raise NadsError(f"The array is empty: its shape is {array.shape}.")
    if array.ndim not in (2, 3, 4):
        raise NadsError(
            "An array must be rows (n, D), grey images (n, H, W), or images (n, H, W, C) or "
            f"(n, C, H, W), but this one has shape {array.shape}. Reshape your data."
        )
    if array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.shape[1] > 4:
        raise NadsError(
            f"An array of shape {array.shape} is ambiguous: one image, or {len(array)} narrow "
            "grey ones? For one image, add a first axis: array[None]."
        )
    if labels is not None and labels.shape != (len(array),):
        raise NadsError(f"There are {len(array)} items, but labels of shape {labels.shape}.")
    if array.ndim > 2:
        return ImageArray(channels_last(array), labels)
    columns = tuple(getattr(data, "columns", ()))
    is_named = bool(columns) and all(isinstance(column, str) for column in columns)
    return Rows(array, labels, columns if is_named else None)


class ArraySource(Source):
    def __init__(self, array: np.ndarray, labels: np.ndarray | None) -> None:
        super().__init__(Mapped(str, range(len(array))), labels=labels)
        self.array = array

    def _content(self, indices: np.ndarray) -> Iterator[bytes]:
        yield f"{self.array.dtype.str}{self.array.shape[1:]}".encode()
        yield from (chunk.tobytes() for chunk in self._chunks(indices))

    def _chunks(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        step = max(1, CHUNK_BYTES // self.array[0].nbytes)
        return (self.array[indices[i : i + step]] for i in range(0, len(indices), step))


class Rows(ArraySource):
    """Rows of numbers, held in an array of shape `(n, D)`."""

    def __init__(
        self, array: np.ndarray, labels: np.ndarray | None, columns: tuple[str, ...] | None
    ) -> None:
        super().__init__(array, labels)
        self.columns = columns

    def _learn_reading(self, indices: np.ndarray) -> Reading:
        sample = self.array[spread(indices, _SAMPLED_ROWS)].astype(np.float64)
        sample = sample[np.isfinite(sample).all(1)]
        if len(sample) >= _FEWEST_RISING:
            for k in np.flatnonzero((np.diff(sample, axis=0) > 0).all(0)).tolist():
                log.warning(
                    f"Column {self._name(k)!r} only rises. If it is a counter or a clock, later "
                    "rows will be flagged for it: leave it out, in a file by --exclude NAME."
                )
        offsets, knees = learned_offsets(sample), learned_knees(sample)
        return Reading(offsets=offsets, knees=knees, columns=self.columns)

    def _shape(self, indices: np.ndarray) -> Shape:
        return self.array.shape[1:]

    def _read(self, indices: np.ndarray, shape: Shape) -> Loaded:
        if (own := (len(positions := self._positions()),)) != shape:
            advice = " For one grey image, add a first axis: array[None]." * (len(shape) == 3)
            raise NadsError(
                f"Expected {describe(shape)}, but the data holds {describe(own)}.{advice}"
            )
        with np.errstate(over="ignore"):
            rows = self.array[np.ix_(np.array(indices, int), np.array(positions, int))].astype(
                np.float64, order="C"
            )
        values = self.reading.converted(torch.from_numpy(rows))
        is_finite = values.isfinite().numpy()
        errors = {
            row: f"Column {self._name(positions[is_finite[row].argmin()])!r} is empty, or holds "
            "NaN, infinity or a number beyond float32."
            for row in np.flatnonzero(~is_finite.all(1)).tolist()
        }
        values[list(errors)] = 0
        return Loaded(values, errors)

    def _positions(self) -> list[int]:
        """Return where the detector's columns lie: found by name, if both sides have names."""
        wanted, own = self.reading.columns, self.columns
        if not (wanted and own) or wanted == own:
            return list(range(self.array.shape[1]))
        if missing := [name for name in wanted if name not in own]:
            raise NadsError(
                f"The detector was fitted with the column {missing[0]!r}, which the data lacks. It "
                f"has: {', '.join(own)}."
            )
        return list(map(own.index, wanted))

    def _name(self, position: int) -> str | int:
        return self.columns[position] if self.columns else position


class ImageArray(ArraySource):
    """Images of one size, held in an array of shape `(n, H, W, C)`."""

    def __init__(self, array: np.ndarray, labels: np.ndarray | None) -> None:
        super().__init__(array, labels)
        check_size(*array.shape[1:3])

    @cached_property
    def _white(self) -> int:
        return white_level(self._chunks(np.arange(len(self))))

    @cached_property
    def _fills_16_bits(self) -> bool:
        return fills_16_bits(self.array[index] for index in spread(np.arange(len(self))))

    def _learn_reading(self, indices: np.ndarray) -> Reading:
        return learned_reading(self.array[index] for index in spread(indices))

    def _shape(self, indices: np.ndarray) -> Shape:
        _, height, width, channels = self.array.shape
        return min(channels, 3), height, width

    def _read(self, indices: np.ndarray, shape: Shape) -> Loaded:
        check_image_shape(shape)
        values = np.empty((len(indices), *shape), np.uint8)
        errors: dict[int, str] = {}
        start, reading = 0, self.reading
        for chunk in self._chunks(indices):  # large images must not all be in memory at once
            if chunk.dtype.kind == "f":
                for row in np.flatnonzero(~np.isfinite(chunk).all(axis=(1, 2, 3))).tolist():
                    chunk[row], errors[start + row] = 0, "The image holds NaN or infinity."
            if may_misread(chunk.dtype, reading) and (reading.levels or not self._fills_16_bits):
                causes = enumerate((depth_error(image, reading) for image in chunk), start)
                errors |= {position: cause for position, cause in causes if cause}
            white = self._white if needs_white(chunk, reading.levels) else 1
            images = confined(to_uint8(chunk, white, reading.levels), reading.region)
            images = greyed(images) if reading.grey else images
            values[start : start + len(chunk)] = conform(images, shape)
            start += len(chunk)
        values[list(errors)] = 0
        return Loaded(torch.from_numpy(values), errors)
