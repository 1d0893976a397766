"""Recognising the files that `nads` wrote, so that no command overwrites a user's file."""

import hashlib
import re
import zlib
from pathlib import Path

from ..errors import NadsError
from .files import is_stream, writing

_READ = 4096  # bytes at each end of a file
_START = re.compile(
    rb"item,score,p_value,outlier(,kind)?\r?\n"  # nads score
    rb'|\{"items": \[(\{"item": |\], "threshold": )'  # with --json
    rb"|(?s:<!doctype html>.*<title>NADS (report|acceptance test)</title>)"
    rb"|# Results of nads compare\r?\n|Means over seeds, with 95% intervals"  # now, and before 0.5
    rb"|method,measure,outliers,score,seeds,"
    rb'|\{\s*"format": \d+,\s*"results": \[\s*\{\s*"method": '
)
_ONNX_END = re.compile(rb"\x10false_alarm_rate\x12.[\d.e-]+\Z", re.DOTALL)  # its last metadata
_PNG_START, _PNG_END = b"\x89PNG", 12  # the last chunk has so many bytes
_PDF_START, _PDF_MARK = b"%PDF-", b"% nni-nads "


def check_replaceable(path: Path) -> None:
    """Raise an error if `path` is an existing file that `nads` did not write."""
    with writing(path):
        if path.exists() and not is_stream(path) and not _is_ours(path):
            raise NadsError(
                f"{path} exists, and is not as nads wrote it, so it is not replaced. "
                "Move it away, or write elsewhere."
            )


def signed_png(content: bytes) -> bytes:
    """Return the PNG with its hash in a text chunk, so that a later edit can be detected."""
    return content[:-_PNG_END] + _signature(content[:-_PNG_END]) + content[-_PNG_END:]


def signed_pdf(content: bytes) -> bytes:
    """Return the PDF with its hash in a last comment, so that a later edit can be detected."""
    return content + _PDF_MARK + hashlib.sha256(content).hexdigest()[:16].encode() + b"\n"


def _signature(picture: bytes) -> bytes:
    chunk = b"tEXtSoftware\0nni-nads " + hashlib.sha256(picture).hexdigest()[:16].encode()
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)


def _is_ours(path: Path) -> bool:
    """Tell whether nads wrote this file. An empty one counts, as it was made to be filled."""
    with path.open("rb") as file:
        start = file.read(_READ)
        if start.startswith(_PNG_START):
            content = start + file.read()
            picture = content[: -_PNG_END - len(_signature(b""))]
            return content == signed_png(picture + content[-_PNG_END:])
        if start.startswith(_PDF_START):
            content = start + file.read()
            return content == signed_pdf(content.rpartition(_PDF_MARK)[0])
        file.seek(max(0, path.stat().st_size - _READ))
        end = file.read()
    return bool(not start or _START.match(start) or _ONNX_END.search(end))
