"""`open_data`, which turns any form of data that the user gives into a `Source`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..errors import NadsError
from .array_files import open_idx, open_npy, open_npz
from .arrays import open_array
from .decoding import IMAGE_SUFFIXES
from .folder import open_files, open_folder, open_list
from .items import open_items
from .names import Address, parse
from .sets import open_set
from .source import Source
from .tables import TABLE_SUFFIXES, open_table

__all__ = ["open_data"]


def open_data(data: Any) -> Source:
    """Open a path, a set's name, an array, a tensor, a PIL image, a list or a torch `Dataset`.

    Args:
        data: Any form that docs/data.md lists. A text may end in a class filter such as `@0-4`.

    Returns:
        The items, in a fixed order. `read(indices, shape).values` is a uint8 tensor `(n, C, H, W)`
        for images, and a float32 tensor `(n, D)` for rows.

    Example:
        >>> digits = open_data("digits:test@0-4")
        >>> digits.read([0, 1], (3, 16, 16)).values.shape
        torch.Size([2, 3, 16, 16])
    """
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return _open_address(parse(os.fspath(data), Path.cwd()))
    if isinstance(data, Image.Image):
        return open_items([data])
    if isinstance(data, DataLoader):
        raise NadsError("Give the DataLoader's dataset instead: loader.dataset.")
    if isinstance(data, IterableDataset) or (
        isinstance(data, Dataset) and not hasattr(data, "__len__")
    ):
        raise NadsError("A Dataset needs a length and items by index, to be read more than once.")
    if isinstance(data, Dataset):
        return open_items(data)
    if isinstance(data, list | tuple | Iterator) or _is_column_of_objects(data):
        items = list(data)
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            return open_files(items)
        return open_items(items)
    if hasattr(data, "toarray"):
        raise NadsError("Sparse data is not supported. Give data.toarray().")
    if isinstance(data, Mapping) or not hasattr(data, "__array__"):
        raise NadsError(
            f"Cannot read data of type {type(data).__name__}. Give a path, a set's name, a dense "
            "array, a tensor, a PIL image, a list of paths or images, or a torch Dataset."
        )
    return open_array(data)


def _is_column_of_objects(data: Any) -> bool:
    """Tell whether this is a 1-D array of paths or images, as scikit-learn and pandas pass them."""
    return getattr(data, "ndim", None) == 1 and getattr(data.dtype, "kind", "") in ("O", "U")


def _open_address(address: Address) -> Source:
    place = address.place
    source = _open_path(place) if isinstance(place, Path) else open_set(place)
    if not address.classes:
        return source
    if source.labels is None:
        raise NadsError(f"{place} has no class labels, so @{address.classes} cannot filter it.")
    keep = np.zeros(len(source), bool)
    for first, last in address.class_ranges():
        within = (first <= source.labels) & (source.labels <= last)
        if not within.any():
            term = first if first == last else f"{first}-{last}"
            raise NadsError(
                f"{place} has no item of class {term}; its classes run from "
                f"{source.labels.min()} to {source.labels.max()}."
            )
        keep |= within
    return source.subset(np.flatnonzero(keep))


def _open_path(path: Path) -> Source:
    suffix = path.suffix.lower()
    if path.is_dir():
        return open_folder(path)
    if suffix in IMAGE_SUFFIXES:
        return open_files([path])
    if not path.is_file():
        raise NadsError(f"{path} is a broken link, or neither a file nor a folder.")
    readers = {".npy": open_npy, ".npz": open_npz, ".txt": open_list}
    readers |= dict.fromkeys(TABLE_SUFFIXES, open_table)
    source: Source = readers.get(suffix, open_idx)(path)
    source.origin = path
    return source
