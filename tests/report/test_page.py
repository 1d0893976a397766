import html
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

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
    assert f"{page[1]} of the 10</span> images" in text
    assert "torn.png" in text
    assert HOSTILE not in text
    assert HOSTILE in html.unescape(text)
    assert set(re.findall(r'src="(\w+)', text)) == {"data"}


@pytest.fixture
def tab(page):
    """The page in Chromium, which fails the test on any error or request."""
    if not shutil.which("chromium"):
        pytest.skip("no Chromium")
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        tab, troubles = browser.new_page(viewport={"width": 390, "height": 800}), []
        tab.goto("about:blank")
        tab.on("pageerror", troubles.append)
        tab.on("console", troubles.append)
        tab.goto(page[0].as_uri())
        yield tab
        assert not troubles
        browser.close()


def test_in_chromium_a_reader_searches_sorts_looks_and_ticks(tab, page, nads, digits_run, tmp_path):
    def column(number):
        return tab.locator(f"#items tbody tr:visible td:nth-child({number})").all_inner_texts()

    assert tab.title() == "NADS report" and not tab.locator("[onerror]").count()
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    assert len(column(1)) == 11 + 71 + 35
    tab.fill("#search", "NEW $")
    tab.click("#items th >> text=item")
    assert column(1) == [HOSTILE, *(f"{k}.png" for k in range(1, 10)), "torn.png"]
    tab.click("#items th >> text=score")
    assert (scores := list(map(float, column(3)))) == sorted(scores)

    strict = Detector.load(digits_run).set_params(false_alarm_rate=0.2)
    tab.select_option("#rate", label="20%")
    banner = tab.locator(".verdict[data-set='1']")
    assert f"{(strict.predict('digits:test@0-1') == -1).sum()} of the 71" in banner.inner_text()
    assert banner.get_attribute("class") != "verdict "  # green is for nothing flagged

    def picture():
        tab.wait_for_timeout(300)
        return tab.evaluate("document.getElementById('large').toDataURL()")

    names = column(1)
    tab.locator("#items tbody tr:visible").nth(8).press("Enter")
    assert tab.inner_text("#large-name") == names[8] and tab.is_visible("#nearest img")
    tinted = picture()
    tab.keyboard.press("h")
    assert picture() != tinted
    tab.click("#heat")
    assert picture() == tinted
    for key in ("f", "ArrowLeft", "f", "Escape"):
        tab.keyboard.press(key)
    with tab.expect_download() as download:
        tab.click("#save")
    download.value.save_as(listing := tmp_path / download.value.suggested_filename)
    assert set(open_data(listing).names) == set(names[7:9])
    assert nads("update", digits_run, "--normal", listing, "--out", tmp_path / "updated")[0] == 0


def test_a_report_without_new_data_shows_the_suspects(nads, digits_run, tmp_path):
    assert nads("report", digits_run, "--out", tmp_path / "report.html")[0] == 0
    suspects = (tmp_path / "report.html").read_text().split('id="suspects"')[1].split("</div>")[0]
    assert suspects.count("<figure>") == 24


def test_a_levels_cell_is_the_mean_of_its_steps():
    steps = {
        "level0_step0_edge02": {"a": 0.9, "b": 0.1},
        "level0_step1_edge02": {"a": 0.3, "b": 0.7},
    }
    assert level_means(steps | {"other": {"c": 1}})[0][0, 2] == pytest.approx({"a": 0.6, "b": 0.4})
