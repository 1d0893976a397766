"""Arrays, in memory or mapped from disk: rows of numbers, or images of one size."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..errors import NadsError
from .pixels import channels_last, check_size, conform, to_uint8, white_level
from .source import Loaded, Mapped, Shape, Source, check_image_shape, describe

__all__ = ["as_array", "open_array"]

CHUNK_BYTES = 1 << 24


def as_array(data: Any) -> np.ndarray:
    """Numbers from a tensor, a data frame, nested lists or anything else that NumPy takes."""
    if isinstance(data, torch.Tensor):
        tensor = data.float() if data.dtype == torch.bfloat16 else data
        return tensor.numpy(force=True)
    try:
        if hasattr(data, "to_numpy") and np.asarray(data).dtype == object:
            return data.to_numpy(np.float64, na_value=np.nan)  # pandas' own mark for a gap
        array = np.asarray(data)
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise NadsError(f"Cannot read this {type(data).__name__} as numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise NadsError(f"The data must be real numbers, not {array.dtype}.")
    return array


def open_array(data: Any, labels: np.ndarray | None = None) -> Source:
    array = as_array(data)
    if array.size == 0:
        raise NadsError(f"The array is empty: its shape is {array.shape}.")
    if array.ndim not in (2, 3, 4):
        raise NadsError(
            "An array must be rows (n, D), grey images (n, H, W), or images (n, H, W, C) or "
            f"(n, C, H, W), but this one has shape {array.shape}."
        )
    if array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.shape[1] > 4:
        raise NadsError(
            f"An array of shape {array.shape} is ambiguous: one image, or {len(array)} narrow "
            "grey ones? For one image, add a first axis: array[None]."
        )
    if labels is not None and labels.shape != (len(array),):
        raise NadsError(f"There are {len(array)} items, but labels of shape {labels.shape}.")
    return Rows(array, labels) if array.ndim == 2 else ImageArray(channels_last(array), labels)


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
    def _shape(self, indices: np.ndarray) -> Shape:
        return self.array.shape[1:]

    def _read(self, indices: np.ndarray, shape: Shape) -> Loaded:
        if shape != self.shape:
            advice = " For one grey image, add a first axis: array[None]." * (len(shape) == 3)
            raise NadsError(
                f"Expected {describe(shape)}, but the data holds {describe(self.shape)}.{advice}"
            )
        with np.errstate(over="ignore"):
            values = self.array[indices].astype(np.float32, order="C")
        errors = _zero_non_finite(values, "The row holds NaN, infinity or a number beyond float32.")
        return Loaded(torch.from_numpy(values), errors)


class ImageArray(ArraySource):
    """Images `(n, H, W, C)`. Their range is settled here, over the whole array."""

    def __init__(self, array: np.ndarray, labels: np.ndarray | None) -> None:
        super().__init__(array, labels)
        check_size(*array.shape[1:3])
        kind = array.dtype.kind
        self.white = white_level(self._chunks(np.arange(len(array)))) if kind == "f" else 1
        if kind == "i" or (kind == "u" and array.itemsize > 2):
            to_uint8(np.array([array.min(), array.max()]))  # refuses what is not 0..255

    def _shape(self, indices: np.ndarray) -> Shape:
        _, height, width, channels = self.array.shape
        return min(channels, 3), height, width

    def _read(self, indices: np.ndarray, shape: Shape) -> Loaded:
        check_image_shape(shape)
        values = np.empty((len(indices), *shape), np.uint8)
        errors: dict[int, str] = {}
        start = 0
        for chunk in self._chunks(indices):  # large images must not all be in memory at once
            if chunk.dtype.kind == "f":
                failed = _zero_non_finite(chunk, "The image holds NaN or infinity.")
                errors |= {start + position: cause for position, cause in failed.items()}
            values[start : start + len(chunk)] = conform(to_uint8(chunk, self.white), shape)
            start += len(chunk)
        values[list(errors)] = 0
        return Loaded(torch.from_numpy(values), errors)


def _zero_non_finite(items: np.ndarray, cause: str) -> dict[int, str]:
    failed = ~np.isfinite(items).all(axis=tuple(range(1, items.ndim)))
    items[failed] = 0
    return dict.fromkeys(np.flatnonzero(failed).tolist(), cause)
