"""Sources whose images come one at a time, each with its own size, and may each fail."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from ..errors import NadsError
from .pixels import conform
from .source import Loaded, Shape, Source, check_image_shape

__all__ = ["Pictures", "spread"]

T = TypeVar("T")

SAMPLE = 64


def spread(indices: np.ndarray) -> np.ndarray:
    """A bounded sample of `indices`, the same on every call."""
    if len(indices) <= SAMPLE:
        return indices
    # Not evenly spaced, since two cameras may take turns in a folder.
    return indices[np.sort(np.random.default_rng(0).choice(len(indices), SAMPLE, replace=False))]


class Pictures(Source):
    @abstractmethod
    def _pixels(self, index: int) -> np.ndarray:
        """One image as uint8 `(H, W, C)`. Whatever this raises becomes that item's error."""

    def whole(self, index: int) -> np.ndarray:
        def opaque(pixels: np.ndarray) -> np.ndarray:
            height, width, channels = pixels.shape
            return conform(pixels[None], (min(channels, 3), height, width))[0].transpose(1, 2, 0)

        images, errors = self._each(np.array([index]), opaque)
        if errors:
            raise NadsError(errors[0])
        return images[0]

    def _shape(self, indices: np.ndarray) -> Shape:
        sample = spread(indices)
        sizes, errors = self._each(sample, np.shape)
        if not sizes:
            example = f" {self.names[sample[0]]}: {errors[0]}" if errors else ""
            raise NadsError(f"None of the {len(sample)} images tried can be read.{example}")
        heights, widths, channels = zip(*sizes.values(), strict=True)
        return min(max(channels), 3), int(np.median(heights)), int(np.median(widths))

    def _read(self, indices: np.ndarray, shape: Shape) -> Loaded:
        check_image_shape(shape)
        images, errors = self._each(indices, lambda pixels: conform(pixels[None], shape)[0])
        values = np.zeros((len(indices), *shape), np.uint8)
        for position, image in images.items():
            values[position] = image
        return Loaded(torch.from_numpy(values), errors)

    def _content(self, indices: np.ndarray) -> Iterator[bytes]:
        for position in range(len(indices)):
            images, _ = self._each(indices[position : position + 1], lambda pixels: pixels)
            yield repr(images[0].shape).encode() + images[0].tobytes() if images else b"unreadable"

    def _each(
        self, indices: np.ndarray, function: Callable[[np.ndarray], T]
    ) -> tuple[dict[int, T], dict[int, str]]:
        """`function` of each readable image and the cause for each other one, by position."""
        results: dict[int, T] = {}
        errors: dict[int, str] = {}
        with warnings.catch_warnings():
            # Pillow warns of odd metadata, and of sizes within our own limit.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            for position, index in enumerate(indices.tolist()):
                try:
                    results[position] = function(self._pixels(index))
                except MemoryError:
                    raise
                except Exception as error:  # decoders raise all sorts on damaged files
                    errors[position] = _cause(error)
        return results, errors


def _cause(error: Exception) -> str:
    if isinstance(error, NadsError):
        return str(error)
    return (
        f"Cannot read the image: {getattr(error, 'strerror', None) or str(error) or repr(error)}."
    )
