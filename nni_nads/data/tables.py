"""Reading a table of numbers from a CSV, TSV or Parquet file."""

import glob
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import NadsError
from .arrays import Rows
from .reading import Reading

__all__ = ["TABLE_SUFFIXES", "Table", "open_table"]

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
MAX_BYTES = 2 << 30
_TIMES = ("date", "time")  # the starts of DuckDB's names for such types
_MISSING = ["", "NA", "N/A", "n/a", "#N/A"]
_NUMBER = r"[-+.\d][-+.\deE_]*"  # a first row of these is no header, though its types may differ


class Table(Rows):
    """The rows of a file. A cell that holds no number is NaN, and `texts` names its column.

    A detector reads only the columns that it was fitted on, so text may stand beside those.
    """

    def __init__(
        self, array: np.ndarray, columns: tuple[str, ...] | None, texts: dict[int, str]
    ) -> None:
        super().__init__(array, None, columns)
        self.texts = texts  # by a column's position: a message that shows its first text

    def without(self, names: Collection[str]) -> "Table":
        """Return the table without the columns of these names."""
        columns = self.columns or ()
        kept = [k for k, name in enumerate(columns) if name not in names]
        if not kept:
            raise NadsError(f"All columns of {self.origin} are excluded.")
        texts = {new: self.texts[old] for new, old in enumerate(kept) if old in self.texts}
        table = Table(self.array[:, kept], tuple(columns[k] for k in kept), texts)
        table.origin = self.origin
        return table

    def _learn_reading(self, indices: np.ndarray) -> Reading:
        self._check_numbers(range(self.array.shape[1]))
        return super()._learn_reading(indices)

    def _positions(self) -> list[int]:
        self._check_numbers(positions := super()._positions())
        return positions

    def _check_numbers(self, positions: Collection[int]) -> None:
        if texts := [self.texts[k] for k in positions if k in self.texts]:
            raise NadsError(
                f"{self.origin} holds text where numbers are needed: {'; '.join(texts[:5])}. Write "
                "numbers as 1234.5, or fit without a column by --exclude NAME."
            )


def open_table(path: Path) -> Table:
    """Read a table, with its separator and header as DuckDB finds them, but not its times."""
    import duckdb

    if (size := path.stat().st_size) > MAX_BYTES:
        raise NadsError(
            f"{path} has {size / 2**30:,.1f} GiB, and a table may have {MAX_BYTES >> 30}. A .npy "
            "file is read from disk, and has no limit."
        )
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            table = _loaded(database, path)
            types = {k: kind.id for k, kind in zip(table.columns, table.types, strict=True)}
            # Under a header, a column without a name is an index, or follows a last separator.
            named = [k for k in types if not re.fullmatch(r"column\d+", k)]
            names = [k for k in named or types if not types[k].startswith(_TIMES)]
            if not names or not len(table):
                raise NadsError(f"{path} holds no rows of numbers.")
            cells = ['"{}"'.format(k.replace('"', '""')) for k in names]
            numbers = [f"TRY_CAST({cell} AS DOUBLE)" for cell in cells]
            columns = table.project(", ".join(f"{x} AS _{k}" for k, x in enumerate(numbers)))
            firsts = ", ".join(
                f"first({cell}::VARCHAR) FILTER ({cell} IS NOT NULL AND {x} IS NULL)"
                for cell, x in zip(cells, numbers, strict=True)
            )
            array = np.stack([np.ma.filled(x, np.nan) for x in columns.fetchnumpy().values()], 1)
            (words,) = table.aggregate(firsts).fetchall()
    except duckdb.Error as error:
        cause = " ".join(filter(None, str(error).partition("Possible")[0].splitlines()[:3]))
        raise NadsError(
            f"Cannot read {path} as a table. A CSV file must be in UTF-8, with the same columns "
            f"in each row. {cause}"
        ) from None
    if unread := [k for k in types if k not in names]:
        log.info(f"Not reading the times or unnamed columns in {path.name}: {', '.join(unread)}.")
    texts = {k: f"column {names[k]!r} has {x[:40]!r}" for k, x in enumerate(words) if x is not None}
    return Table(array, tuple(names) if named else None, texts)


def _loaded(database: Any, path: Path) -> Any:
    name, options = glob.escape(str(path.absolute())), dict[str, Any](hive_partitioning=False)
    if path.suffix.lower() == ".parquet":
        table = database.read_parquet(name, **options)
    else:
        # Left to itself, DuckDB drops in silence the first rows or the comments that do not fit.
        options |= {"sample_size": -1, "na_values": _MISSING, "skiprows": 0, "comment": ""}
        table = database.read_csv(name, **options)
        if all(re.fullmatch(_NUMBER, k) for k in table.columns):
            table = database.read_csv(name, header=False, **options)
    table.create("rows")  # or a cast of text would be moved into the reading, and fail there
    return database.table("rows")
