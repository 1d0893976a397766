"""Atomic writes, so that a file is either absent, as it was, or whole; and the lock on a folder."""

import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import NadsError


@contextmanager
def atomic(path: Path, *, through_hard_links: bool = True) -> Iterator[Path]:
    """Yield a draft to write to; it takes the place of `path` if the block succeeds.

    A link keeps pointing where it did, and a file keeps its mode. A pipe or a device is no file
    to replace, and is itself yielded.
    """
    with writing(path):
        if path.is_dir():
            raise NadsError(f"Cannot write {path}: it is a folder. Name a file.")
        if is_stream(path):
            yield path
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        # Not by the process's number, which one on another machine may have too.
        draft = target.with_name(f".draft-{os.urandom(4).hex()}-{target.name[-40:]}")
        try:
            draft.write_bytes(b"")
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            _replace(target, draft, through_hard_links)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NadsError(f"Cannot write {path}: {error.strerror or error}.") from error


def is_stream(path: Path) -> bool:
    """/dev/stdout is one even where the shell sends it to a file."""
    is_descriptor = path.absolute().parent in map(Path, ("/dev", "/dev/fd", "/proc/self/fd"))
    return path.exists() and (is_descriptor or not path.is_file())


def _replace(target: Path, draft: Path, through_hard_links: bool) -> None:
    if target.exists():
        if through_hard_links and target.stat().st_nlink > 1:
            shutil.copyfile(draft, target)
            return
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def locked(folder: Path, name: str, wait: bool = False) -> Iterator[None]:
    """Hold the lock of that name in `folder`, or refuse at once unless asked to `wait`."""
    lock = FileLock(folder / f".{name}.lock", timeout=-1 if wait else 0)
    # Only the thread that took the lock can give it back, and a tuner ends on another thread.
    with ThreadPoolExecutor(1) as keeper:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            keeper.submit(lock.acquire).result()
        except Timeout:
            raise NadsError(f"Another process is working in {folder}.") from None
        except OSError as error:
            raise NadsError(f"Cannot write {folder}: {error.strerror}.") from error
        try:
            yield
        finally:
            keeper.submit(lock.release).result()


def cache_folder() -> Path:
    """For what can always be built again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nni-nads"


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as draft, draft.open("ab") as file:  # a stream must not be cut short
        file.write(content)


def write_text(path: Path, text: str) -> None:
    # File names that are not valid UTF-8 reach us as surrogates.
    write_bytes(path, text.encode("utf-8", errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    """A file of our own. Another name for it is a backup, as `cp -al` makes, and stays as it is."""
    with atomic(path, through_hard_links=False) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="ascii")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise NadsError(f"Cannot read {path}: {error.strerror}.") from error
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
