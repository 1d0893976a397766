"""Atomic writes, so that a file is either absent, as it was, or whole; and the lock on a folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import NadsError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft beside `path` to write to; it replaces `path` if the block succeeds."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise NadsError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def locked(folder: Path, name: str) -> Iterator[None]:
    """Hold the lock of that name in `folder`, or refuse at once."""
    lock = FileLock(folder / f".{name}.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise NadsError(f"Another process is working in {folder}.") from None
    except OSError as error:
        raise NadsError(f"Cannot write {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    # File names that are not valid UTF-8 reach us as surrogates.
    write_bytes(path, text.encode("utf-8", errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise NadsError(f"{path} is damaged: {error}.") from error


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose `format` this release understands."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise NadsError(f"{path} is damaged: it has no format version.")
    if content["format"] > newest:
        raise NadsError(
            f"{path} has format {content['format']}, from a newer nni-nads than this one, which "
            f"reads up to {newest}. Upgrade nni-nads."
        )
    return content
