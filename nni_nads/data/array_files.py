"""Readers for array files: .npy, .npz and IDX (MNIST's format). None is ever unpickled."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import NadsError
from .arrays import open_array
from .source import Source

__all__ = ["open_idx", "open_npy", "open_npz"]

MAX_UNPACKED_BYTES = 8 << 30
_GZIP_RATIO = 1032  # the highest compression ratio that gzip can reach
DATA_KEYS, LABEL_KEYS = ("x", "images", "data"), ("y", "labels")
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def open_npy(path: Path) -> Source:
    with _reading(path):
        return open_array(np.lib.format.open_memmap(path, mode="r"))


def open_npz(path: Path) -> Source:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}

        def load(key: str) -> np.ndarray:
            _check_unpacked_size(members[key].file_size)
            with archive.open(members[key]) as file:
                _check_whole(file, members[key].file_size)
                return np.lib.format.read_array(file, allow_pickle=False)

        label_keys = [key for key in members if key.lower() in LABEL_KEYS]
        others = [key for key in members if key not in label_keys]
        data_keys = [key for key in others if key.lower() in DATA_KEYS] or others
        if len(data_keys) != 1:
            raise NadsError(
                f"It holds the arrays {list(members)}. Save the data alone, or under just one of "
                f"the keys {', '.join(DATA_KEYS)}."
            )
        labels = _class_numbers(load(label_keys[0])) if label_keys else None
        return open_array(load(data_keys[0]), labels)


def open_idx(path: Path) -> Source:
    """Open an IDX file, plain or gzipped, with the label file beside it if named as in MNIST."""
    labels = None
    if "images" in path.name:
        stem = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
        if sibling := next(filter(Path.is_file, map(path.with_name, (stem, f"{stem}.gz"))), None):
            with _reading(sibling):
                labels = _class_numbers(_read_idx(sibling))
    with _reading(path):
        return open_array(_read_idx(path), labels)


def _read_idx(path: Path) -> np.ndarray:
    zipped = path.suffix.lower() == ".gz"
    with gzip.open(path) if zipped else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES:
            raise NadsError(
                "It is not an image, a .npy or .npz array, a .csv, .tsv or .parquet table, or an "
                "IDX file."
            )
        dtype, sizes = np.dtype(IDX_TYPES[magic[2]]), file.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise NadsError("The IDX file is truncated within its header.")
        shape = struct.unpack(f">{magic[3]}I", sizes)
        expected, start = math.prod(shape) * dtype.itemsize, file.tell()
        if zipped:
            _check_unpacked_size(min(expected, _GZIP_RATIO * path.stat().st_size))
            # Read in pieces, since the header may overstate the size, and up to the checksum.
            content = bytearray()
            while piece := file.read(min(1 << 24, expected + 1 - len(content))):
                content += piece
        found = len(content) if zipped else path.stat().st_size - start
    if found != expected:
        raise NadsError(
            f"The IDX file is {'truncated' if found < expected else 'too long'}: its shape "
            f"{shape} needs {expected:,} bytes, and {found:,} follow the header."
        )
    if zipped:
        return np.frombuffer(content, dtype).reshape(shape)
    return np.memmap(path, dtype, "r", start, shape)


def _class_numbers(labels: np.ndarray) -> np.ndarray | None:
    """Return the labels as integers, or None if they are not classes.

    Text labels are numbered in sorted order.
    """
    if labels.ndim == 0 or labels.size != len(labels):
        return None
    labels = labels.ravel()
    if labels.dtype.kind in "US":
        return np.unique(labels, return_inverse=True)[1]
    return np.array(labels, np.int64) if (labels == np.trunc(labels)).all() else None


def _check_whole(file: IO[bytes], size: int) -> None:
    """Refuse a truncated array, for which NumPy would allocate all that its header claims."""
    npy = np.lib.format
    is_short = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)
    expected, found = math.prod(shape) * dtype.itemsize, size - file.tell()
    if found < expected and not dtype.hasobject:
        raise NadsError(
            f"The array is truncated: its shape {shape} needs {expected:,} bytes, and {found:,} "
            "follow the header."
        )
    file.seek(0)


def _check_unpacked_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise NadsError(
            f"It unpacks to {size / 2**30:,.1f} GiB, over the limit of {MAX_UNPACKED_BYTES >> 30}. "
            "A .npy or plain IDX file is read from disk, and has no limit."
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any failure to read `path` into an error that names the file."""
    try:
        yield
    except MemoryError:
        raise NadsError(
            f"Cannot read {path}: There is not enough memory to unpack it. A .npy or plain IDX "
            "file is read from disk."
        ) from None
    except (OSError, ValueError, OverflowError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error)
        if "Python objects" in cause or "allow_pickle" in cause:
            cause = "It holds pickled Python objects, which are never loaded. Save numbers instead."
        elif not isinstance(error, NadsError | OSError):
            cause = f"The file is truncated, damaged or of another format ({cause})."
        raise NadsError(f"Cannot read {path}: {cause}") from error
