"""`nads evaluate --page`."""

import json
import shutil

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from nni_nads import Detector
from nni_nads.report import acceptance

KIND = "<i>fours"


@pytest.fixture(scope="module")
def root(tmp_path_factory, save_digits):
    """Some "good" digits are sevens, and some "defective" ones are zeros."""
    root = tmp_path_factory.mktemp("acceptance")
    save_digits("digits:train@0", [root / "train/good/0.png"])
    save_digits("digits:test@1", [root / f"test/good/one {k}.png" for k in range(20)])
    save_digits("digits:test@7", [root / f"test/good/seven {k}.png" for k in range(8)])
    save_digits("digits:test@4", [root / f"test/{KIND}/{k}.png" for k in range(9)])
    save_digits("digits:test@0", [root / f"test/faint/<b>{k}.png" for k in range(4)])
    for folder in ("good", "faint"):
        (root / f"test/{folder}/!torn.png").write_bytes(b"")  # first, so that it shifts the rest
    (root / "ground_truth/faint").mkdir(parents=True)
    Image.fromarray(255 * np.eye(8, dtype=np.uint8)).save(root / "ground_truth/faint/<b>1_mask.png")
    return root


def cells(tab, row):
    return tab.locator(row).locator("td").all_text_contents()


def test_the_page_counts_and_shows_what_the_detector_gets_wrong(
    nads, opened, digits_run, root, tmp_path
):
    code, out, _ = nads("evaluate", digits_run, root, "--json", "--page", tmp_path / "a.html")
    assert code == 0 and "all" in json.loads(out)
    tab = opened(tmp_path / "a.html", java_script_enabled=False)
    photos = sorted(root.glob("test/*/[!!]*.png"))
    verdicts = dict(zip(photos, Detector.load(digits_run).predict(photos), strict=True))
    good = [path for path in photos if path.parent.name == "good"]
    bad = [path for path in photos if path not in good]
    escapes = {f"{path.parent.name}: {path.name}" for path in bad if verdicts[path] == 1}
    rejects = {path.name for path in good if verdicts[path] == -1}

    for section, word, wrong, total in (
        ("#escaped", "Escapes", escapes, len(bad)),
        ("#rejected", "Rejects", rejects, len(good)),
    ):
        assert set(tab.locator(f"{section} .card .name").all_text_contents()) == wrong
        _, count, _, interval = cells(tab, f"#result tr:has-text('{word}')")
        assert count == f"{len(wrong)} of {total}" and count in cells(tab, "#outcomes .chosen")
        k = len(wrong)
        exact = scipy.stats.beta.ppf([0.025, 0.975], [k, k + 1], [total - k + 1, total - k])
        shown = [float(bound) / 100 for bound in interval.replace("%", "").split(" to ")]
        assert shown == pytest.approx(exact, rel=5e-3)
    assert f"There were {len(rejects)}" in tab.inner_text("#why")  # more than 5% explains
    assert tab.inner_text("#unreadable").count("!torn.png") == 2
    assert not tab.inner_text("#cautions").strip() and not tab.locator("i, b, script").count()
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    (picture := tab.locator("#escaped img").first).click()
    assert picture.bounding_box()["height"] > 500
    tab.click(".close:visible")
    assert picture.bounding_box()["height"] < 200
    tab.set_viewport_size({"width": 680, "height": 1000})  # A4 within its margins
    tab.emulate_media(media="print")
    assert tab.locator(".signature").bounding_box()["y"] < 980
    left_out = tab.inner_text("#left-out:has(+ .signature)")
    assert "2 of the 43 files, which could not be read: 1 good and 1 defective" in left_out


def test_an_unfair_test_says_so(nads, digits_run, root, tmp_path, save_digits):
    save_digits("digits:train@0", [tmp_path / f"good/{k}.png" for k in range(5)])
    shutil.copy(tmp_path / "good/0.png", tmp_path / "good/copy.png")
    sets = ["--inliers", tmp_path / "good", "--outliers", root / "test" / KIND]
    (page := tmp_path / "a.html").write_text("<!doctype html><title>NADS acceptance test</title>")
    assert nads("evaluate", digits_run, *sets, "--false-alarm-rate", 0.2, "--page", page)[0] == 0
    text = page.read_text(encoding="utf-8")
    assert "made from 6 of the 6 good" in text and "only 9 defective and 5 good" in text
    assert "rate of 20%, but the detector is set to 5%" in text
    assert "could not be read" not in text


def test_a_users_file_and_too_many_parts_are_refused(nads, digits_run, root, tmp_path, monkeypatch):
    (page := tmp_path / "mine.html").write_text("mine")
    assert "not replaced" in nads("evaluate", digits_run, root, "--page", page)[2]
    monkeypatch.setattr(acceptance, "MAX_ITEMS", 40)
    assert "takes 40 items, not 43" in nads("evaluate", digits_run, root, "--page", page)[2]
