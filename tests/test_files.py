"""What `--out` may replace, and how."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from nni_nads.files import locked, write_json, write_text


def test_links_pipes_and_modes_survive(tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (tmp_path / "soft").symlink_to(target)
    write_text(tmp_path / "soft", "first")
    assert (tmp_path / "soft").is_symlink() and target.read_text() == "first"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    (tmp_path / "hard").hardlink_to(target)
    write_text(tmp_path / "hard", "second")
    assert target.read_text() == "second"
    write_json(tmp_path / "hard", "our own file")
    assert target.read_text() == "second"  # a backup by `cp -al`
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        heard = pool.submit(pipe.read_text)
        write_text(pipe, "third")
    assert heard.result() == "third" and pipe.is_fifo()
    assert len(list(tmp_path.iterdir())) == 4


def test_a_lock_can_be_given_back_on_another_thread(tmp_path):
    (held := ExitStack()).enter_context(locked(tmp_path, "run"))
    with ThreadPoolExecutor() as pool:
        pool.submit(held.close).result()
    with locked(tmp_path, "run"):
        assert (tmp_path / ".run.lock").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("score run new.npy --out new.npy", "part of the input"),
        ("score run photos --out link", "part of the input"),
        ("report run photos --out photos/a.png", "part of the input"),
        ("score run photos --masks photos/masks", "lies within"),
        ("score run photos --masks ground_truth", "holds true masks"),
        ("score run photos --out run/detector/detector.json", "belongs to the detector"),
        ("export run/detector --out run/detector/weights.safetensors", "belongs to the detector"),
        ("sample run --out run/plan.json", "belongs to the detector"),
        ("score run photos --out .", "is a folder"),
    ],
)
def test_what_a_command_reads_is_never_replaced(
    words, message, nads, digits_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(digits_run, "run")
    np.save("new.npy", np.zeros((2, 8, 8), np.uint8))
    (tmp_path / "photos").mkdir()
    (tmp_path / "ground_truth").mkdir()
    Image.new("L", (8, 8)).save("photos/a.png")
    (tmp_path / "link").symlink_to("photos/a.png")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    code, _, messages = nads(*words.split())
    assert (code, contents()) == (1, before)
    assert message in messages


def test_names_that_are_not_utf8_work_throughout(nads, tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    for k, image in enumerate(np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8)):
        Image.fromarray(image).save(folder / os.fsdecode(b"\xe9%d.png" % k))
    run = tmp_path / os.fsdecode(b"r\xfcn")
    fast = ["--strategy=uniform", "--members=1", "--member-steps=5", "--depth=1"]
    known = ["--inliers", folder, "--outliers", folder, folder]
    for words in (
        ["fit", folder, "--out", run, *fast, *known],
        ["score", run, folder, "--json", "--masks", run / "masks"],
        ["report", run, folder, *known],
        ["info", run],
    ):
        code, _, messages = nads(*words)
        assert code == 0, messages
