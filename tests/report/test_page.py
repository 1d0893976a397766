import html
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from nni_nads import Detector
from nni_nads.common.files import write_text
from nni_nads.data.reader import open_data
from nni_nads.data.review import open_review
from nni_nads.detection.fitted import FittedDetector
from nni_nads.detection.gallery import Gallery
from nni_nads.figures.architecture import cells_of
from nni_nads.report.page import render
from nni_nads.report.rates import digits_apart, offered_rates

HOSTILE = '"><img src=x onerror=document.title=1>$^$.png'
LATIN = os.fsdecode(b"caf\xe9.png")
ROWS = "#items tbody tr:visible"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, save_digits):
    folder = tmp_path_factory.mktemp("report") / "new $_^$"
    save_digits("digits:test@4", [folder / name for name in (HOSTILE, LATIN, "four.png")])
    save_digits("digits:test@0", [folder / f"zero {k}.png" for k in range(1, 8)])
    (folder / "torn.png").write_bytes(b"")
    return folder


@pytest.fixture(scope="module")
def page(digits_run, folder):
    new, good, bad = ((n, open_data(n)) for n in (str(folder), "digits:test@1", "digits:test@7"))
    text = render(FittedDetector.load(digits_run), str(digits_run), new, good, dict([bad]))
    write_text(folder.with_name("report.html"), text)
    return folder.with_name("report.html")


@pytest.fixture
def tab(opened, page):
    return opened(page)


def column(tab, cell=".name:first-child"):
    return tab.locator(f"{ROWS} {cell}").all_text_contents()


def row(tab, name):
    return tab.locator("#items tbody tr", has=tab.get_by_text(name, exact=True))


def marks_shown(tab):
    pressed = "#items [aria-pressed=true]"
    pair = "all => all.map(b => [b.closest('tr').cells[0].textContent, b.value])"
    return dict(tab.eval_on_selector_all(pressed, pair))


def saved(tab, folder):
    with tab.expect_download() as download:
        tab.click("#save")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_the_page_is_whole_in_itself_and_names_stay_text(page, tab):
    text = page.read_text(encoding="utf-8")
    assert HOSTILE not in text and HOSTILE in html.unescape(text)
    assert set(re.findall(r'src="(\w+)', text)) == {"data"}
    assert tab.title() == "NADS report" and not tab.locator("[onerror]").count()
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth)")


@pytest.mark.parametrize("way", ["back", "reload"])
def test_marks_stay_on_their_photos_and_the_page_in_one_state(way, tab, tmp_path):
    row(tab, "four.png").get_by_text("good").click()
    row(tab, "zero 3.png").press("d")
    tab.click("#items th >> text=item")
    tab.select_option("#rate", label="20%")
    tab.fill("#search", ".png")
    before = tab.inner_text("body")
    if way == "back":
        tab.goto("about:blank")
        tab.go_back()
    else:
        tab.reload()
    assert marks_shown(tab) == {"four.png": "good", "zero 3.png": "defective"}
    assert (tab.input_value("#rate"), tab.input_value("#search")) == ("0.2", ".png")
    assert tab.inner_text("body") == before
    good, defective = open_review(saved(tab, tmp_path))
    assert (good.names, defective.names) == (["four.png"], ["zero 3.png"])


def test_two_tabs_share_the_marks_and_a_new_report_keeps_those_of_its_photos(
    tab, page, nads, digits_run, folder, tmp_path
):
    (other := tab.context.new_page()).goto(page.as_uri())
    row(tab, "four.png").press("g")
    expect(row(other, "four.png").locator("[aria-pressed=true]")).to_have_text("good")
    row(other, "zero 1.png").press("d")
    tab.reload()
    assert marks_shown(tab) == {"four.png": "good", "zero 1.png": "defective"}
    assert nads("report", digits_run, folder / "four.png", "--out", tmp_path / "r.html")[0] == 0
    tab.goto((tmp_path / "r.html").as_uri())
    assert column(tab) == ["four.png"] and marks_shown(tab) == {"four.png": "good"}
    assert [source.names for source in open_review(saved(tab, tmp_path)) if source] == [
        ["four.png"]
    ]


def test_the_keys_mark_the_photo_that_is_pointed_at_and_space_marks_none(tab):
    row(tab, "four.png").get_by_text("good").click()
    row(tab, "zero 1.png").hover()
    tab.keyboard.press("d")
    tab.keyboard.press("Space")
    assert marks_shown(tab) == {"four.png": "good", "zero 1.png": "defective"}


def test_back_closes_the_large_view_and_stays_on_the_page(tab, page):
    row(tab, "four.png").press("Enter")
    tab.evaluate("history.back()")
    expect(tab.locator("#viewer")).to_be_hidden()
    assert tab.url == page.as_uri()
    row(tab, "four.png").press("Enter")
    tab.click("#close")
    tab.wait_for_function("() => !history.state?.isViewing")  # so Back leaves, at one press


def test_a_view_that_is_opened_again_at_once_after_back_stays_open(tab):
    row(tab, "four.png").press("Enter")
    went_back = tab.evaluate(
        """() => new Promise((resolve) => {
          addEventListener("popstate", () => view(viewed), { once: true });
          let calls = 0;
          byId("viewer").addEventListener("close", () => resolve(calls));
          history.back();
          history.back = () => calls++;
        })"""
    )
    assert not went_back and tab.is_visible("#viewer")


def test_all_that_is_flagged_has_a_card_and_the_cards_are_counted(tab):
    says = column(tab, ".says")
    flagged, readable = says.count("flagged"), len(says) - 1
    assert tab.locator("#cards .flagged").count() == flagged > 24
    told = f"Showing {flagged} of {readable}, with {flagged} of the {flagged} flagged."
    assert tab.inner_text("#card-count") == told
    assert tab.is_visible("#items td.score") and not tab.is_visible("#items td.p")  # on a phone


def test_each_offered_rate_has_a_threshold_of_its_own_that_keeps_it(digits_run):
    detector = FittedDetector.load(digits_run)
    scores = {"default": [*range(27), 30, 30]}  # tied, so 1 in 30 cannot be told from 2
    fields = {"calibration_groups": [], "calibration_kinds": [], "false_alarm_rate": 0.2}
    detector.spec = detector.spec.model_copy(update=fields | {"calibration": scores, "left_out": 0})
    assert offered_rates(detector) == [0.1, 0.2]


def test_masks_are_no_photos_and_known_outliers_are_no_drift(
    nads, digits_run, save_digits, tmp_path
):
    save_digits("digits:test@4", [tmp_path / f"set/test/four/{k}.png" for k in range(12)])
    (masks := tmp_path / "set/ground_truth/four").mkdir(parents=True)
    Image.fromarray(255 * np.eye(8, dtype=np.uint8)).save(masks / "0_mask.png")
    words = [tmp_path / "set", "--outliers", "digits:test@7", "--out", tmp_path / "r.html"]
    assert nads("report", digits_run, *words)[0] == 0
    text = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "0_mask" not in text and " of the 12 images" in text
    banners = re.findall(r'data-set="1">(.*?)</div>', text, re.DOTALL)
    assert banners and not any("drift" in banner for banner in banners)


def test_a_browser_that_stores_nothing_says_so_and_still_saves(opened, page, tmp_path):
    tab = opened(page, "Object.defineProperty(window, 'localStorage', {get() { throw Error(); }})")
    for name in ("four.png", "zero 1.png"):
        row(tab, name).press("g")
    assert tab.is_visible("#unkept") and len(open_review(saved(tab, tmp_path))[0]) == 2


def test_marks_from_the_large_view_go_straight_into_update(tab, nads, digits_run, tmp_path):
    tab.fill("#search", "NEW $")
    tab.click("#items th >> text=item")
    row(tab, HOSTILE).press("Enter")
    for key in ("d", "g", "ArrowRight", "g", "ArrowRight", "g", "g", "ArrowRight", "g"):
        tab.keyboard.press(key)  # a mark is changed, one is taken off, and torn.png takes none
    tab.click("#next")
    tab.click("#large-mark >> text=defective")
    tab.keyboard.press("Escape")
    expect(row(tab, "zero 1.png")).to_be_focused()
    assert "good: 2 (2 flagged). Defective: 1 (1 missed)" in tab.inner_text("#marked")
    review = saved(tab, tmp_path)
    photos = json.loads(review.read_bytes())["photos"]
    marks = {Path(photo["path"]).name: photo["mark"] for photo in photos}
    assert marks == {HOSTILE: "good", LATIN: "good", "zero 1.png": "defective"}
    code, out, messages = nads("update", digits_run, "--review", review, "--out", tmp_path / "new")
    assert code == 0 and "2 good items and 0 defects" in out and "are not learned" in messages


def test_all_that_depends_on_the_rate_follows_it(tab, digits_run):
    lefts = []
    for rate in (0.05, 0.2):
        detector = Detector.load(digits_run).set_params(false_alarm_rate=rate)
        flagged = detector.predict("digits:test@1") == -1
        tab.select_option("#rate", str(rate))
        assert f"{flagged.sum()} of the {len(flagged)}" in tab.inner_text("[data-set='1']:visible")
        threshold = tab.inner_text("#rule strong:visible")
        assert float(threshold) == pytest.approx(-detector.offset_, rel=1e-3)
        assert threshold in tab.inner_text(".line:visible")
        lefts.append(tab.locator(".line:visible").bounding_box()["x"])
        assert f"recall at {rate:.0%}" in tab.inner_text("#record")
        cells = zip(*(column(tab, selector) for selector in (".score", ".p", ".says")), strict=True)
        for score, p, says in cells:
            assert (float(score) > float(threshold)) == (float(p) <= rate) == (says != "normal")
    assert lefts[1] < lefts[0]


def test_a_value_just_above_a_limit_does_not_look_like_it():
    assert digits_apart([0.0345, 0.103], [0.05, 0.1], 2) == 3
    assert digits_apart([0.1, 0.10004, np.inf], [0.1], 3) == 5


def test_the_search_finds_names_and_paths_and_says_when_it_finds_none(tab, folder):
    path = folder / "zero 3.png"
    for typed in ("ZERO 3 ", str(path), f'"{path}"', r"D:\copy\zero 3.png", "$/zero 3"):
        tab.fill("#search", typed)
        assert column(tab) == ["zero 3.png"], typed
    tab.fill("#search", score := column(tab, ".score")[0])
    assert not column(tab) and tab.inner_text("#found") == f"Nothing matches “{score}”."
    tab.fill("#search", "")
    tab.select_option("#only", "unreadable")
    assert column(tab) == ["torn.png"]
    tab.select_option("#only", "all")
    tab.set_viewport_size({"width": 1000, "height": 800})  # a phone has no column for p
    tab.click("#items th >> text=p")
    assert (p_values := list(map(float, column(tab, ".p")))) == sorted(p_values)


def test_a_long_table_comes_in_parts_and_is_searched_whole(opened, nads, digits_run, tmp_path):
    assert nads("report", digits_run, "digits:train", "--out", tmp_path / "long.html")[0] == 0
    tab, count = opened(tmp_path / "long.html"), len(open_data("digits:train"))
    assert tab.inner_text("#found") == f"Showing the first 1000 of {count}."
    tab.fill("#search", last := tab.evaluate("items.at(-1).name"))
    assert last in column(tab)
    tab.fill("#search", "")
    tab.click("#more-rows")
    assert len(column(tab)) == count and not tab.is_visible("#more-rows")


def test_the_large_view_fits_a_phone_and_switches_its_heat(tab):
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.locator("#items").bounding_box()["width"] <= 360
    tab.locator("#cards canvas").first.click()
    for width, height in ((360, 640), (640, 360)):
        tab.set_viewport_size({"width": width, "height": height})
        for part in ("#close", "#large-mark", "#large", "#nearest img", "#nearest figcaption"):
            box = tab.locator(part).bounding_box()
            assert 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= height - box["height"]
        assert tab.locator("#large").bounding_box()["height"] > 200
    picture = "document.getElementById('large').toDataURL()"
    tab.wait_for_function("() => document.getElementById('large').width == 600")
    tinted = tab.evaluate(picture)
    tab.keyboard.press("h")
    tab.wait_for_function(f"tinted => {picture} != tinted", arg=tinted)
    tab.click("#heat")
    tab.wait_for_function(f"tinted => {picture} == tinted", arg=tinted)


def test_print_clips_no_table(tab):
    tab.set_viewport_size({"width": 680, "height": 1000})  # A4 within its margins
    tab.emulate_media(media="print")
    is_whole = "e => e.scrollHeight <= e.clientHeight && e.scrollWidth <= e.clientWidth"
    assert tab.eval_on_selector_all(".scroll, body", f"all => all.every({is_whole})")
    assert tab.is_visible("#rule") and not tab.is_visible("#rate")


def test_without_scripts_the_verdicts_and_the_pictures_show(opened, page, digits_run, folder):
    tab = opened(page, java_script_enabled=False)
    photos = [path for path in folder.iterdir() if path.name != "torn.png"]
    flagged = (Detector.load(digits_run).predict(photos) == -1).sum()
    banner = tab.inner_text("[data-set='0']:visible")
    assert f"{flagged} of the 10 images" in banner and "torn.png" in banner
    assert tab.locator("#cards img:visible").count() == column(tab, ".says").count("flagged")
    assert tab.locator("#suspects img:visible").count() == 24
    assert "flagged" in column(tab, ".says") and not tab.is_visible("#search")


def test_no_suspect_is_shown_as_the_nearest_normal_item(tab):
    nearest = tab.evaluate("Object.values(data.references).map(photo => photo.name)")
    suspects = tab.locator("#suspects .name").all_text_contents()
    assert nearest and len(suspects) == 24 and not set(nearest) & set(suspects)


@pytest.mark.parametrize(("count", "shown", "nearest"), [(1, 1, 0), (8, 3, 5), (20, 6, 14)])
def test_few_good_items_leave_some_to_compare_with(count, shown, nearest):
    names = list(map(str, range(count)))
    embeddings = torch.arange(float(count))[:, None]
    gallery = Gallery(names, ["left out", *reversed(names)], [], {"embeddings": embeddings})
    assert gallery.likeliest_suspects == list(range(shown))
    assert gallery.nearest_unsuspected(torch.tensor([99.0])) == nearest


def test_a_report_without_new_data_shows_the_suspects(opened, nads, digits_run, tmp_path):
    assert nads("report", digits_run, "--out", tmp_path / "report.html")[0] == 0
    tab = opened(tmp_path / "report.html")
    tab.select_option("#rate", label="20%")
    tab.locator("#suspects .card").nth(23).click()
    assert tab.is_visible("#large")


def test_each_step_has_its_own_cell_and_a_deep_flow_shows_four():
    steps = {
        "level0_step0_edge02": {"a": 0.9, "b": 0.1},
        "level0_step1_edge02": {"a": 0.3, "b": 0.7},
    }
    assert cells_of(steps | {"other": {"c": 1}})[0, 1] == {(0, 2): {"a": 0.3, "b": 0.7}}
    deep = {f"level0_step{k}_edge02": {"a": 1} for k in range(31)}
    assert list(cells_of(deep)) == [(0, 0), (0, 10), (0, 20), (0, 30)]
