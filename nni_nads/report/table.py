"""Verdicts as CSV."""

import csv
from collections.abc import Iterable
from typing import TextIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", " ")


def write_csv(
    file: TextIO,
    names: Iterable[str],
    scores: Iterable[float],
    p_values: Iterable[float],
    flags: Iterable[bool],
) -> None:
    writer = csv.writer(file)
    writer.writerow(["item", "score", "p_value", "outlier"])
    for name, score, p, flag in zip(names, scores, p_values, flags, strict=True):
        # A spreadsheet would run "=..." as a formula; "./=..." is text, and the same path.
        text = f"./{name}" if name.startswith(_FORMULA_STARTS) else name
        printable = text.encode(errors="backslashreplace").decode()
        writer.writerow([printable, f"{score:.8g}", f"{p:.6g}", int(flag)])
