"""The photos of a folder that a camera writes to, each as soon as it is whole."""

import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import NamedTuple

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.polling import PollingObserver

from ..data.decoding import decode_file
from ..data.folder import image_names, is_clutter, is_image
from ..data.snapshot import Snapshot
from ..errors import NadsError

QUIET = 0.3  # seconds for which a file must stay as it is; some formats decode when half written
PATIENCE = 10.0  # seconds more, after which one that does not decode is taken for damaged
_TICK = 0.05
_EVENTS = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileAttribEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.EventsLostEvent,  # it names the whole folder, which is then listed again
]


class Arrival(NamedTuple):
    """One state of a file. A camera that writes to the same name again makes a new one."""

    modified: int  # in nanoseconds; first, so that the oldest sorts first
    name: str
    size: int


def arrivals(
    folder: Path, is_done: Callable[[Arrival], bool], poll: bool, stop: Event
) -> Generator[tuple[Arrival, Snapshot], None, None]:
    """Those that are there and those that come, until `stop` is set."""
    folder = folder.resolve()
    due: dict[Arrival, float] = {}  # when to read each
    on_last_try: set[Arrival] = set()
    with _changes(folder, poll) as changed:
        watched = folder.stat()
        changed.put(folder)  # only now, or a photo could come between the listing and the watch
        while not stop.wait(_TICK):
            if not folder.is_dir() or not os.path.samestat(folder.stat(), watched):
                raise NadsError(f"{folder} was moved or removed, so it is watched no longer.")
            for path in {changed.get() for _ in range(changed.qsize())}:
                for name in _names(folder, path):
                    if (arrival := _state(folder, name)) and not is_done(arrival):
                        due.setdefault(arrival, time.monotonic() + QUIET)
            for arrival in sorted(own for own in due if due[own] <= time.monotonic()):
                del due[arrival]
                photo = _read(folder, arrival)
                if photo is None:
                    changed.put(folder / arrival.name)
                elif photo.error and arrival not in on_last_try:
                    on_last_try.add(arrival)
                    due[arrival] = time.monotonic() + PATIENCE
                else:
                    yield arrival, photo
            on_last_try &= due.keys()


class _Collector(events.FileSystemEventHandler):
    def __init__(self) -> None:
        self.paths: SimpleQueue[Path] = SimpleQueue()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        self.paths.put(Path(os.fsdecode(event.dest_path or event.src_path)))


@contextmanager
def _changes(folder: Path, poll: bool) -> Iterator[SimpleQueue[Path]]:
    """The files and folders that have changed."""
    collector, observer = _Collector(), PollingObserver() if poll else Observer()
    with ExitStack() as running:
        try:
            observer.schedule(
                collector, str(folder), recursive=True, event_filter=_EVENTS, follow_symlink=True
            )
            running.enter_context(observer)
        except OSError as error:
            raise NadsError(f"Cannot watch {folder}: {error.strerror}. Try --poll.") from error
        yield collector.paths


def _names(folder: Path, path: Path) -> list[str]:
    """Of the images at or below `path`, as `nads score` would name them."""
    relative = path.relative_to(folder)
    if any(map(is_clutter, relative.parts)):
        return []
    while path.is_dir():
        try:
            return [(relative / name).as_posix() for name in image_names(path)]
        except FileNotFoundError:
            continue  # a subfolder went while it was being listed
        except OSError as error:
            raise NadsError(f"Cannot list {error.filename}: {error.strerror}.") from error
    return [relative.as_posix()] if is_image(path.name) else []


def _state(folder: Path, name: str) -> Arrival | None:
    path = folder / name
    try:
        status = path.stat(follow_symlinks=path.exists())  # a broken link gets its row too
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise NadsError(f"Cannot look at {path}: {error.strerror}.") from error
    return Arrival(status.st_mtime_ns, name, status.st_size)


def _read(folder: Path, arrival: Arrival) -> Snapshot | None:
    """None if the file has changed or gone, before or while it is read."""
    if _state(folder, arrival.name) != arrival:
        return None
    photo = Snapshot(arrival.name, partial(decode_file, folder / arrival.name))
    return photo if _state(folder, arrival.name) == arrival else None
