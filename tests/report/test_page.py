import html
import os
import re
import shutil
import subprocess

import pytest
from PIL import Image

from nni_nads import Detector
from nni_nads.data.reader import open_data
from nni_nads.report.architecture import level_means

HOSTILE = '"><img src=x onerror=document.title=1>$^$.png'


@pytest.fixture
def page(nads, digits_run, tmp_path):
    (folder := tmp_path / "new $_^$").mkdir()
    images = open_data("digits:test@4").read(range(10), (1, 8, 8)).values
    for i, image in enumerate(images):
        Image.fromarray(image[0].numpy()).save(folder / (f"{i}.png" if i else HOSTILE))
    (folder / "torn.png").write_bytes(b"")
    known = ["--inliers", "digits:test@0-1", "--outliers", "digits:test@7"]
    assert nads("report", digits_run, folder, *known, "--out", tmp_path / "report.html")[0] == 0
    flagged = (Detector.load(digits_run).predict(images) == -1).sum()
    return tmp_path / "report.html", flagged


def test_the_page_is_whole_in_itself_and_says_the_verdict(page):
    text = page[0].read_text(encoding="utf-8")
    assert f"{page[1]} of the 10 images" in text
    assert "torn.png" in text
    assert HOSTILE not in text
    assert HOSTILE in html.unescape(text)
    assert set(re.findall(r'src="(\w+)', text)) == {"data"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
def test_chromium_shows_every_picture_and_keeps_names_as_text(page, tmp_path):
    probe = tmp_path / "probe.html"
    probe.write_text(
        """<iframe src="report.html" onload="const d = this.contentDocument;
        document.body.textContent = ['RESULT', d.title, d.querySelectorAll('.card').length,
        [...d.images].filter(i => !i.naturalWidth).length,
        d.querySelectorAll('[onerror]').length].join('|')"></iframe>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", probe.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "RESULT|NADS report|10|0|0" in shown


def test_a_report_without_new_data_shows_the_suspects(nads, digits_run, tmp_path):
    assert nads("report", digits_run, "--out", tmp_path / "report.html")[0] == 0
    suspects = (tmp_path / "report.html").read_text().split('id="suspects"')[1]
    assert suspects.count("<figure>") == 24


def test_a_levels_cell_is_the_mean_of_its_steps():
    steps = {
        "level0_step0_edge02": {"a": 0.9, "b": 0.1},
        "level0_step1_edge02": {"a": 0.3, "b": 0.7},
    }
    assert level_means(steps | {"other": {"c": 1}})[0][0, 2] == pytest.approx({"a": 0.6, "b": 0.4})
