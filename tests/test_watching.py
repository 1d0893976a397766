"""`nads score --watch`, on real folders."""

import csv
import io
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from nni_nads import NadsError
from nni_nads.serving import arrivals
from nni_nads.serving.scoring import Request
from nni_nads.serving.watching import watch

DIGITS = np.rint(load_digits().images[:200] * 255 / 16).astype(np.uint8)


def png(number):
    Image.fromarray(DIGITS[number]).save(content := io.BytesIO(), "png")
    return content.getvalue()


def rows_of(path):
    text = path.read_bytes().decode() if path.exists() else ""
    return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline="")))


def until(is_so):
    deadline = time.monotonic() + 120  # only so that a failure ends
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "day.csv"


@pytest.fixture
def watching(digits_run, inbox, out, monkeypatch):
    """Watches within its block, and gives a function that waits for a photo's rows."""
    monkeypatch.setattr(arrivals, "QUIET", 0.05)

    @contextmanager
    def block(poll=False, **flags):
        def wait(item, times=1):
            until(lambda: job.done() or [r["item"] for r in rows_of(out)].count(item) >= times)
            if job.done():
                job.result()
            return {row["item"]: row for row in rows_of(out)}

        with ThreadPoolExecutor(1) as pool:
            request = Request(digits_run, str(inbox), out, **flags)
            job = pool.submit(watch, request, poll, stop := Event())
            try:
                yield wait
            finally:
                stop.set()
            job.result()

    return block


@pytest.mark.parametrize("poll", [False, True])
def test_photos_get_the_rows_of_nads_score_however_they_come(
    poll, watching, nads, digits_run, inbox, tmp_path
):
    (inbox / "before.png").write_bytes(png(0))
    with watching(poll, masks=tmp_path / "masks") as wait:
        wait("before.png")
        for name in (".hidden.png", "notes.txt", "renamed.part", "=1+1.png", b"\xe9.png"):
            (inbox / os.fsdecode(name)).write_bytes(png(len(name)))
        (inbox / "renamed.part").rename(inbox / "renamed.png")
        for folder in (inbox / "made/within", tmp_path / "moved"):
            folder.mkdir(parents=True)
            (folder / "a.png").write_bytes(png(7))
        (tmp_path / "moved").rename(inbox / "moved")
        wait("moved/a.png")
        (inbox / "moved/b.png").write_bytes(png(1))
        expected = list(csv.DictReader(io.StringIO(nads("score", digits_run, inbox)[1])))
        for row in expected:
            rows = wait(row["item"])
    assert len(rows_of(tmp_path / "day.csv")) == len(expected) == 7
    assert len(list((tmp_path / "masks").rglob("*_mask.png"))) == 7
    for row in expected:
        own = rows[row["item"]]
        assert (own["outlier"], own["p_value"]) == (row["outlier"], row["p_value"])
        assert float(own["score"]) == pytest.approx(float(row["score"]), rel=1e-4)


def test_a_half_written_photo_waits_and_holds_up_no_other(watching, inbox, out, monkeypatch):
    monkeypatch.setattr(arrivals, "PATIENCE", 1000)
    with watching() as wait, (inbox / "slow.png").open("wb", buffering=0) as slow:
        slow.write(png(0)[:60])
        (inbox / "whole.png").write_bytes(png(0))
        assert list(wait("whole.png")) == ["whole.png"]
        slow.write(png(0)[60:])
        rows = wait("slow.png")
    assert len(rows_of(out)) == 2 and rows["slow.png"]["score"] == rows["whole.png"]["score"]


def test_a_bad_file_gets_a_row_that_says_why(watching, inbox, monkeypatch):
    monkeypatch.setattr(arrivals, "PATIENCE", 0.05)
    bad = {"empty.png": b"", "cut.png": png(0)[:60], "text.jpg": b"hello", "phone.heic": b"0"}
    for name, content in bad.items():
        (inbox / name).write_bytes(content)
    (inbox / "link.png").symlink_to("nowhere")
    whys = ["empty", "truncated", "not an image", "not supported", "link is broken"]
    with watching() as wait:
        for name, why in zip([*bad, "link.png"], whys, strict=True):
            row = wait(name)[name]
            assert why in row["error"] and (row["score"], row["outlier"]) == ("inf", "1")


def test_a_name_that_is_written_again_is_a_new_photo(watching, inbox, out):
    with watching() as wait:
        for times, number in enumerate((0, 7), 1):
            (inbox / "latest.png").write_bytes(png(number))
            wait("latest.png", times)
    assert [row["outlier"] for row in rows_of(out)] == ["0", "1"]


def test_after_a_kill_no_photo_is_lost_or_scored_twice(watching, digits_run, inbox, out):
    names = ['a, "b"\nc.png', os.fsdecode(b"\xe9.png"), *(f"{k}.png" for k in range(100))]
    for k, name in enumerate(names):
        (inbox / name).write_bytes(png(k))
    words = ["score", digits_run, "--watch", inbox, "--out", out]
    command = [sys.executable, "-c", "from nni_nads.cli import main; main()", *words]
    with subprocess.Popen(command) as process:
        try:
            until(lambda: len(rows_of(out)) >= 5 or process.poll() is not None)
            with pytest.raises(NadsError, match="Another process"):
                watch(Request(digits_run, str(inbox), out))
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    out.write_bytes(out.read_bytes()[:-9])  # as a power cut may leave it
    kept = rows_of(out)
    (inbox / "meanwhile.png").write_bytes(png(0))
    with watching() as wait:
        rows = wait("meanwhile.png")
    assert rows_of(out)[: len(kept)] == kept
    assert len(rows_of(out)) == len(rows) == len(names) + 1


def test_a_csv_that_is_moved_away_is_begun_anew(watching, inbox, out):
    with watching() as wait:
        (inbox / "early.png").write_bytes(png(0))
        wait("early.png")
        out.rename(out.with_name("yesterday.csv"))
        (inbox / "late.png").write_bytes(png(1))
        assert list(wait("late.png")) == ["late.png"]


def test_a_folder_that_is_replaced_ends_the_watch(watching, inbox):
    (inbox / "a.png").write_bytes(png(0))
    with pytest.raises(NadsError, match="was moved or removed"), watching() as wait:
        wait("a.png")
        inbox.rename(inbox.with_name("old"))
        inbox.mkdir()
        wait("never.png")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inbox --watch", "needs --out"),
        ("inbox --watch --out /dev/null", "needs --out"),
        ("nowhere --watch --out day.csv", "needs a folder"),
        ("inbox --watch --out day.csv --json", "takes no --json"),
        ("inbox --watch --out day.csv --masks inbox/masks", "lies within"),
        ("inbox --watch --out mine.csv", "no rows are added"),
        ("inbox --poll", "needs --watch"),
    ],
)
def test_a_bad_request_is_refused(words, message, nads, digits_run, inbox, monkeypatch):
    monkeypatch.chdir(inbox.parent)
    (mine := inbox.with_name("mine.csv")).write_text("part,note")
    code, _, messages = nads("score", digits_run, *words.split())
    assert code == 1 and message in messages
    assert mine.read_text() == "part,note"
