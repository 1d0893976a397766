"""From a folder to a line: layouts, masks, regions, drift and updates, on a toy backbone."""

import json
import shutil

import numpy as np
import pytest
import scipy.stats
from PIL import Image
from sklearn.metrics import roc_auc_score

from nni_nads import Detector


def save(folder, images, ending=""):
    folder.mkdir(parents=True, exist_ok=True)
    for k, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{k}{ending}.png")
    return folder


def stamped(images):
    """A harmless mark, unlike the spot."""
    images = images.copy()
    images[:, 56:80:2, 10:34] = 0
    return images


def test_inspect_gives_everything_in_each_photos_own_pixels(run, photos, spotted):
    detector, (good, bad) = Detector.load(run), photos(2, 1)
    twice = np.array(Image.fromarray(spotted(bad)).resize((256, 192), Image.Resampling.BICUBIC))
    found = detector.inspect(images := [good, spotted(bad), twice])
    np.testing.assert_allclose(found.score, -detector.score_samples(images))
    assert np.array_equal(found.p_value, detector.p_values(images))
    assert found.outlier.tolist() == [False, True, True]
    assert [own.shape for own in found.heat] == [own.shape for own in images]
    assert not found.mask[0].any() and found.boxes[0].shape == (0, 4)
    assert found.mask[1][24:36, 80:92].all() and found.mask[1].mean() < 0.25
    rows, columns = np.nonzero(found.mask[1])
    assert found.boxes[1].tolist() == [
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    ]
    assert found.mask[2][48:72, 160:184].all()


def test_a_good_photo_has_an_empty_mask_at_the_chosen_rate(run, photos):
    detector = Detector.load(run).set_params(false_alarm_rate=0.2).calibrate(photos(99, 5))
    found = detector.inspect(photos(100, 6))
    low, high = scipy.stats.betabinom(100, 20, 80).interval(0.999)
    assert low <= (found.heat.max((1, 2)) > detector.ensemble_.heat_threshold()).sum() <= high
    assert not found.mask[~found.outlier].any()


def test_score_writes_masks_overlays_and_json(run, photos, spotted, nads, tmp_path):
    new = save(tmp_path / "new", photos(1, 1))
    save(new / "late", spotted(photos(1, 2)))
    (new / "torn.png").write_bytes(b"torn")
    words = ["--masks", tmp_path / "masks", "--overlays", tmp_path / "overlays", "--json"]
    good, bad, torn = json.loads(nads("score", run, new, *words)[1])["items"]
    expected = Detector.load(run).inspect([new / "late/0.png"])
    assert (bad["item"], bad["boxes"]) == ("late/0.png", expected.boxes[0].tolist())
    assert (good["outlier"], good["boxes"], torn["outlier"], torn["score"]) == (
        False,
        [],
        True,
        None,
    )
    assert np.array_equal(Image.open(tmp_path / "masks/late/0_mask.png"), 255 * expected.mask[0])
    assert not np.any(Image.open(tmp_path / "masks/0_mask.png"))
    red, _, blue = Image.open(tmp_path / "overlays/late/0_overlay.png").getpixel((86, 30))
    assert red > blue + 50


def test_fit_and_evaluate_on_the_mvtec_layout(quick, photos, spotted, nads, tmp_path):
    root, mask = tmp_path / "set", spotted(np.zeros((5, 96, 128), np.uint8))
    save(root / "train/good", photos(4, 0))
    good, spots = (
        save(root / "test/good", photos(6, 1)),
        save(root / "test/spot", spotted(photos(5, 2))),
    )
    save(root / "test/none", photos(3, 3))
    save(root / "ground_truth/spot", mask, "_mask")
    words = ["--features", quick["features"], "--members", 1, "--out", tmp_path / "run"]
    code, table, messages = nads("fit", root, *words)
    assert code == 0 and "Recognised the MVTec layout: 4 good photos" in messages
    assert "100.0% (48% to 100%)" in table and "False alarms" in table
    assert table.startswith(nads("evaluate", tmp_path / "run", root)[1])

    results = json.loads(nads("evaluate", tmp_path / "run", root, "--json")[1])
    assert list(results) == ["none", "spot", "all"] and "waic" in results["all"]
    detector = Detector.load(tmp_path / "run")
    heat = np.concatenate([detector.inspect(own).heat for own in (good, spots)])
    truth = np.concatenate([np.zeros((6, 96, 128)), mask]) > 0
    row = results["spot"]["default"]
    assert row["pixel_auroc"] == pytest.approx(roc_auc_score(truth.ravel(), heat.ravel()), abs=1e-3)
    assert row["false_alarms"] == (detector.predict(good) == -1).mean()
    assert "aupro" not in results["none"]["default"]


def test_nothing_outside_the_region_counts(quick, photos, spotted, tmp_path):
    region = np.zeros((48, 64), np.uint8)
    region[:, 32:] = 255
    Image.fromarray(region).save(tmp_path / "region.png")
    settings = quick | {"members": 1, "region": tmp_path / "region.png"}
    Detector(**settings).fit(photos(4, 0)).save(tmp_path / "detector")
    (tmp_path / "region.png").unlink()
    detector, good = Detector.load(tmp_path / "detector"), photos(1, 1)
    found = detector.inspect(np.concatenate([good, spotted(good, left=20), spotted(good, left=64)]))
    assert found.score[0] == found.score[1] and found.outlier.tolist() == [False, False, True]
    assert found.mask[2, :, 64:].any() and not found.mask[2, :, :64].any()


def test_drift_is_told_apart_from_defects(run, photos, spotted, nads, tmp_path):
    grainier = (70 + 1.6 * (photos(12, 1) - 70.0)).clip(0, 255).astype(np.uint8)
    for images, is_drift in ((grainier, True), (spotted(photos(12, 1)), False)):
        np.save(tmp_path / "new.npy", images)
        _, out, messages = nads("score", run, tmp_path / "new.npy", "--json")
        assert json.loads(out)["flagged"] == 12
        assert json.loads(out)["drift"]["detected"] == ("nads calibrate" in messages) == is_drift


def test_a_corrected_kind_of_false_alarm_stops(run, photos, spotted, nads, tmp_path):
    alarms = save(tmp_path / "alarms", stamped(photos(30, 9)))
    bare = shutil.copytree(run / "detector", tmp_path / "bare")
    new = np.concatenate([stamped(photos(10, 20)), spotted(photos(5, 21)), photos(20, 22)])
    before = Detector.load(run).score_samples(new)
    assert (Detector.load(run).predict(new[:15]) == -1).all()
    for old, out in ((run, tmp_path / "second"), (bare, tmp_path / "third")):
        assert nads("update", old, "--normal", alarms, "--out", out)[0] == 0
        updated = Detector.load(out)
        assert (updated.predict(new[:10]) == 1).sum() >= 8
        assert (updated.predict(new[10:15]) == -1).all()
        assert (updated.score_samples(new) >= before).all()  # so the calibration still holds
    assert "not empty" in nads("update", run, "--normal", alarms, "--out", run)[2]
    assert "run folder" in nads("update", bare, "--defects", alarms, "--out", tmp_path / "no")[2]


@pytest.fixture(scope="module")
def searched_run(quick, photos, tmp_path_factory):
    """With steps enough to leave the prior. Some seeds see a coarser grain by luck; not this."""
    out = tmp_path_factory.mktemp("searched") / "run"
    Detector(out=out, **quick | {"search_steps": 150, "seed": 1}).fit(photos(60, 0))
    return out


def test_known_defects_choose_other_members_in_an_update(searched_run, photos, nads, tmp_path):
    run = searched_run

    def coarser(images):
        return (70 + 1.06 * (images - 70.0)).round().astype(np.uint8)

    np.save(tmp_path / "known.npy", coarser(photos(40, 7)))
    np.save(tmp_path / "good.npy", photos(2, 8))
    files = {path: path.stat().st_mtime_ns for path in run.rglob("*.*")}
    assert nads("update", run, "--normal", tmp_path / "good.npy", "--out", tmp_path / "a")[0] == 0
    words = ["update", tmp_path / "a", "--defects", tmp_path / "known.npy", "--out", tmp_path / "b"]
    assert "What it now looks at" in nads(*words)[2]
    assert files == {path: path.stat().st_mtime_ns for path in run.rglob("*.*")}

    old, updated = Detector.load(run), Detector.load(tmp_path / "b")
    new, is_good = np.concatenate([photos(40, 1), coarser(photos(40, 2))]), np.repeat([1, 0], 40)
    aurocs = [roc_auc_score(is_good, own.score_samples(new)) for own in (old, updated)]
    assert aurocs[1] > aurocs[0] + 0.05
    spec = updated.ensemble_.spec
    assert sorted(own.added for own in spec.inspection.trades) == sorted(map(str, spec.members))
    assert updated.p_values(new[:40]).mean() > 0.35  # corrections may only raise them
    assert [own.accepted is not None for own in updated.ensemble_.scorer.members] == [True] * 3


def test_other_members_are_calibrated_on_the_photos_of_the_last_calibration(
    searched_run, photos, nads, tmp_path
):
    def grainier(images, gain):
        return (70 + gain * (images - 70.0)).round().clip(0, 255).astype(np.uint8)

    run, since = shutil.copytree(searched_run, tmp_path / "run"), grainier(photos(30, 3), 1.5)
    parts = {"first": since[:20], "more": since[20:], "known": grainier(photos(40, 7), 1.06)}
    first, more, known = (save(tmp_path / name, images) for name, images in parts.items())
    assert nads("calibrate", run, first)[0] == nads("calibrate", run, more, "--add")[0] == 0
    words = ["update", run, "--defects", known, "--out"]
    assert "What it now looks at" in nads(*words, tmp_path / "next")[2]
    updated = Detector.load(tmp_path / "next")
    stored = sorted(updated.ensemble_.spec.calibration["default"])
    assert len(stored) >= 29  # `calibrate` may have left out a suspect
    gaps = np.abs(np.add.outer(stored, updated.score_samples(since)))
    assert gaps.min(1).max() < 0.05

    Detector.load(run).calibrate(photos(19, 4)).save(run)  # Python's photos stay in Python
    assert "would lose that calibration" in nads(*words, tmp_path / "refused")[2]


def test_calibrating_a_copy_within_a_run_leaves_the_runs_cache_alone(run, photos, nads, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    Detector.load(run).save(run / "copy")
    before = set(run.glob("cache/**/*"))
    assert nads("calibrate", run / "copy", save(tmp_path / "new", photos(19, 3)))[0] == 0
    assert set(run.glob("cache/**/*")) == before
