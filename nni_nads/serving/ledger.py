"""The CSV of a watched folder. It is the only record of what is done, so none can contradict it."""

import csv
import io
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ..errors import NadsError
from ..files import writing
from ..spreadsheets import as_text
from .arrivals import Arrival
from .scoring import COLUMNS, cells_of
from .verdicts import Verdict

_HEADER = ",".join([*COLUMNS, "kind", "cause", "error", "modified", "bytes"]).encode() + b"\r\n"
_EPOCH = datetime.fromtimestamp(0, UTC)


class Ledger:
    """Each row is one line, so one that a power cut tore is known by its missing end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._done: set[tuple[str, ...]] = set()
        with writing(path), path.open("a+b") as file:
            file.seek(0)
            if not _HEADER.startswith(file.read(len(_HEADER))):
                raise NadsError(
                    f"{path} exists, and is not as `nads score --watch` wrote it, so no rows are "
                    "added. Move it away, or write elsewhere."
                )
            whole = file.seek(0)
            for line in file:
                if line.endswith(b"\n"):
                    whole += len(line)
                    cells = next(csv.reader([line.decode(errors="replace")]))
                    self._done.add((*cells[:1], *cells[-2:]))
            file.truncate(whole)
        self._write(b"")

    def holds(self, arrival: Arrival) -> bool:
        return _key(arrival) in self._done

    def add(self, arrival: Arrival, verdict: Verdict) -> None:
        item, modified, size = key = _key(arrival)
        why = [_cell(verdict.cause or ""), _cell(verdict.error or "")]
        row = io.StringIO()
        csv.writer(row).writerow([item, *cells_of(verdict), verdict.kind, *why, modified, size])
        self._write(row.getvalue().encode())
        self._done.add(key)

    def _write(self, line: bytes) -> None:
        """The file is opened for each, so that one which was moved away is begun anew."""
        with writing(self.path), self.path.open("ab") as file:
            file.write(line if file.tell() else _HEADER + line)
            file.flush()
            os.fsync(file.fileno())


def _key(arrival: Arrival) -> tuple[str, str, str]:
    modified = _EPOCH + timedelta(microseconds=arrival.modified // 1000)
    return _cell(arrival.name, "./"), modified.isoformat(timespec="microseconds"), str(arrival.size)


def _cell(text: str, prefix: str = "'") -> str:
    line = text.replace("\r", r"\r").replace("\n", r"\n")
    return as_text(line, prefix).encode(errors="backslashreplace").decode()
