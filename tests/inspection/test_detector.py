"""A detector for photos as its user meets it, on a toy backbone."""

import json
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nni_nads import Detector, NadsError
from nni_nads.comparison.grid import Comparison
from nni_nads.data.reader import open_data
from nni_nads.inspection import cache as tile_cache
from nni_nads.pipeline import recipe
from nni_nads.pipeline.planning import planned
from nni_nads.pipeline.stages import fit
from nni_nads.run.folder import Run
from nni_nads.settings import Settings
from nni_nads.updating.kept import KeptPhotos


def peak_of(heat, size):
    return np.unravel_index(heat.argmax(), heat.shape) / np.array(heat.shape) * size


def test_it_is_the_default_for_photos_and_finds_and_places_a_spot(run, photos, spotted):
    detector, good = Detector.load(run), photos(10, 1)
    members = detector.ensemble_.spec.patches.members
    assert len({(member.scale, member.extractor) for member in members}) > 1
    assert detector.predict(spotted(good)).tolist() == [-1] * 10
    for score in ("likelihood", "waic", "typicality", "local"):
        scores = detector.score_samples(np.concatenate([good, spotted(good)]), score)
        assert roc_auc_score(np.repeat([1, 0], 10), scores) > 0.9
    why = detector.explain(spotted(good))
    assert why.heat.shape == (10, 224, 224)
    for heat in why.heat:
        assert np.abs(peak_of(heat, (96, 128)) - (30, 86)).max() < 8


def test_fresh_good_photos_have_uniform_p_values(run, photos):
    p_values = Detector.load(run).p_values(photos(200, 2))
    # The 99% bound of Kolmogorov and Smirnov for 200 photos beside the 60 that calibrate.
    assert scipy.stats.kstest(p_values, "uniform").statistic < 1.63 * np.sqrt(1 / 200 + 1 / 60)


def test_named_extractors_and_densities_add_members(quick, photos):
    settings = quick | {"members": 2, "size": 112}
    detector = Detector(extractors="block2,block3", densities="gaussian", **settings).fit(
        photos(8, 0)
    )
    plain = Detector(**settings).fit(photos(8, 0)).ensemble_.spec.patches.members
    *ours, first, second = detector.ensemble_.spec.patches.members
    assert ours == plain
    assert [(m.extractor, m.density) for m in (first, second)] == [
        ("block2", "gaussian"),
        ("block3", "gaussian"),
    ]


def test_a_photo_scores_alike_in_any_form_and_an_unreadable_one_is_flagged(run, photos, tmp_path):
    detector, images = Detector.load(run), photos(2, 3)
    Image.fromarray(images[0]).convert("RGBA").save(tmp_path / "0.png")
    Image.fromarray(images[1]).save(tmp_path / "1.tif")
    (tmp_path / "2.png").write_bytes(b"torn")
    expected = [*detector.score_samples(images), -np.inf]
    np.testing.assert_allclose(detector.score_samples(tmp_path), expected, 1e-3)
    with pytest.raises(NadsError, match="the data holds rows"):
        detector.predict(np.zeros((3, 5)))


def test_the_members_reach_the_report_and_the_scores_tensorboard(run, nads, photos, tmp_path):
    np.save(tmp_path / "new.npy", photos(3, 1))
    assert nads("report", run, tmp_path / "new.npy", "--out", tmp_path / "report.html")[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count("is compared with the nearest good ones") == 2
    assert "sees defects from about" in page and "estimate" not in page.split("<h1>")[1][:999]
    tags = EventAccumulator(str(run / "tensorboard/assemble")).Reload().Tags()
    assert "4_scores/default/calibration" in tags["histograms"]


def test_a_finished_run_keeps_no_features_and_no_more_photos_than_the_limit(
    run, digits_run, tmp_path, monkeypatch
):
    assert not (digits_run / "cache").exists()
    assert {path.suffix for path in (run / "cache/tiles").iterdir()} == {".png"}
    _, cache, catalogue = KeptPhotos.of(
        shutil.copytree(run, tmp_path / "run"), Detector.load(run).ensemble_
    )
    monkeypatch.setattr(tile_cache, "MAX_KEPT_BYTES", 10_000)
    cache.keep(catalogue)
    assert not cache.folder.exists()


def test_an_interrupted_run_ends_as_an_undisturbed_one(run, photos, tmp_path):
    class Interrupted(Exception):
        pass

    places = {"features": 70, "screen": 1, "members": 2, "calibrate": 5}

    def interrupt(progress):
        if progress.done >= places.get(progress.task, np.inf):
            del places[progress.task]
            raise Interrupted

    again = Run(Settings.parse(Run.open(run).settings.given() | {"out": tmp_path / "run"}))
    for _ in range(len(places)):
        with pytest.raises(Interrupted):
            fit(again, open_data(photos(60, 0)), interrupt)
    fit(again, open_data(photos(60, 0)))
    calm, troubled = ((folder / "detector/weights.safetensors") for folder in (run, again.folder))
    assert calm.read_bytes() == troubled.read_bytes()


def test_known_defects_are_remembered_and_do_not_vouch_for_themselves(
    quick, photos, spotted, tmp_path
):
    settings = quick | {"members": 1, "size": 224, "strategy": "fixed"}
    known, good, bad = spotted(photos(1, 7)), photos(8, 1), spotted(photos(8, 2))
    Detector(defects=known, out=tmp_path, **settings).fit(photos(24, 0))
    taught, blind = Detector.load(tmp_path), Detector(**settings).fit(photos(24, 0))
    with pytest.raises(NadsError, match="known defects have changed"):
        Detector(defects=photos(3, 8), out=tmp_path, **settings).fit(photos(24, 0))
    for same in good, known:
        assert taught.score_samples(same) == pytest.approx(blind.score_samples(same), 1e-3, 1e-2)
    assert (taught.score_samples(bad) < 1.3 * blind.score_samples(bad)).all()


@pytest.mark.parametrize("count", [1, 2, 5, 16])
def test_few_photos_all_train_and_the_threshold_is_said_to_be_an_estimate(
    count, quick, photos, spotted, nads, tmp_path
):
    out = tmp_path / "run"
    detector = Detector(out=out, strategy="fixed", **quick).fit(photos(count, 0))
    assert len(detector.ensemble_.gallery.references) == count
    assert detector.predict(spotted(photos(5, 1))).tolist() == [-1] * 5
    assert (detector.predict(photos(100, 2)) == -1).mean() <= 0.05
    stored = json.loads((out / "detector/detector.json").read_text())
    assert stored["estimate"]["items"] == count
    if count == 1:
        np.save(new := tmp_path / "new.npy", photos(19, 3))
        assert "threshold is an estimate" in nads("score", out, new)[2]
        assert nads("report", out)[0] == 0
        assert "threshold is an estimate" in (out / "report.html").read_text()
        assert nads("calibrate", out, new)[0] == 0
        assert "estimate" not in nads("score", out, new)[2]


def test_a_small_spot_on_a_large_photo_needs_smallest_defect(
    quick, photos, spotted, nads, tmp_path
):
    np.save(tmp_path / "good.npy", photos(3, 0, (600, 800)))
    new = photos(1, 1, (600, 800))
    new = np.concatenate([new, spotted(new, top=400, left=700, side=6)])
    words = ["fit", tmp_path / "good.npy", "--features", quick["features"], "--members", 2]
    # Half a patch of 28 pixels, once the photo's side of 693 has shrunk to 420.
    assert "from about 24 pixels" in nads(*words, "--out", tmp_path / "coarse")[2]
    assert (
        "from about 5 pixels" in nads(*words, "--out", tmp_path / "fine", "--smallest-defect", 5)[2]
    )
    detector = Detector.load(tmp_path / "fine")
    tiling = detector.ensemble_.spec.tiling
    assert len(tiling.tiles((600, 800), tiling.finest)) > 4
    assert detector.predict(new).tolist() == [1, -1]
    assert np.abs(peak_of(detector.explain(new).heat[1], (600, 800)) - (403, 703)).max() < 12


def test_exposures_of_a_part_are_one_group_with_no_flag(quick, photos, tmp_path):
    shots = np.concatenate([(photos(60, 0) * gain).astype(np.uint8) for gain in (0.6, 1, 1.3)])
    run = Run(Settings.parse(quick | {"out": tmp_path / "run", "size": 56}))
    with run.claimed():
        plan = planned(run, open_data(shots), lambda _: None)
    assert len({(plan.group(item), item % 60) for item in plan.training}) == 60
    assert len(set(map(plan.group, plan.training))) == 60


def test_overlapping_crops_do_not_flatter_the_threshold(quick, photos):
    steps, rates = range(0, 253, 28), []  # whole patches, which even a toy backbone knows again
    for seed in range(6):
        (surface,) = photos(1, seed, (364, 364))
        crops = np.stack([surface[y : y + 112, x : x + 112] for y in steps for x in steps])
        detector = Detector(**quick | {"size": 112}).fit(np.tile(crops, (2, 1, 1)))  # copies too
        rates.append((detector.predict(photos(100, 99, (112, 112))) == -1).mean())
    # A surface holds ten separate crops, so one rate's range is wide. If flattered, it is 100%.
    assert np.mean(rates) < 0.1
    assert {m.density for m in detector.ensemble_.spec.patches.members} == {"memory-bank"}
    assert "overlap one another" in detector.ensemble_.spec.estimate.note


def test_compare_sets_searched_flows_beside_the_banks_on_an_inspection_set(
    quick, photos, spotted, nads, tmp_path
):
    masks = spotted(np.zeros((6, 96, 128), np.uint8))
    parts = {"train/good": photos(40, 0), "test/good": photos(6, 1), "ground_truth/spot": masks}
    for part, images in (parts | {"test/spot": spotted(photos(6, 2))}).items():
        (tmp_path / "set" / part).mkdir(parents=True)
        for k, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / "set" / part / f"{k}.png")
    words = [f"--{key.replace('_', '-')}={value}" for key, value in quick.items()]
    words += ["--size=112", "--seeds=1", "--member-steps=5", "--out", tmp_path / "out"]
    code, _, messages = nads("compare", tmp_path / "set", *words)
    assert code == 0, messages
    text = (tmp_path / "out/results.md").read_text()
    rows = [line.split("|")[2:-1] for line in text.splitlines() if line.startswith("| fixed")]
    _, (auroc, _, _, pixel_auroc), (*_, work) = rows
    assert "no verdict against nads" in text and "| pixel AUROC |" in text
    assert float(work) == 0.23  # every block, on 3x5 of 8x8 patches
    auroc, margin = map(float, auroc.split(" ± "))  # over the test photos
    assert min(auroc - margin, float(pixel_auroc)) > 0.9
    assert list(Detector.load(tmp_path / "out/nads/seed-0").ensemble_.spec.flows) == [
        "vector",
        "map",
    ]
    with pytest.raises(NadsError, match="odin needs the settings `inliers`"):
        Comparison.parse({"data": "set", "out": "other", "methods": "odin"}, tmp_path)


def test_photos_of_many_things_keep_the_likelihood(quick, photos, tmp_path, monkeypatch):
    def chosen(**settings):
        run = Run(Settings.parse(quick | settings | {"out": tmp_path}))
        return recipe.choose_recipe(run, open_data(photos(40, 0)))[0].name

    assert (chosen(), chosen(preset="paper")) == ("patches", "likelihood")
    monkeypatch.setattr(recipe.Backbone, "forward", lambda _, x, layers: [torch.eye(len(x))])
    assert (chosen(), chosen(objective="defects")) == ("likelihood", "patches")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"smallest_defect": 4, "features": "none"}, "`smallest_defect` is for .* asks for pixels"),
        ({"strategy": "fixed", "objective": "likelihood"}, "fixed is for memory banks"),
        ({"defects": np.zeros((2, 5))}, "the data holds rows"),
        ({"defects": np.zeros((1, 96, 128), np.uint8)}, "also among the good photos, as 2"),
        ({"defects": np.ones((1, 96, 128), np.uint8)}, "need 6 good photos .* there are 3"),
        ({"strategy": "darts"}, "Nothing is searched on photos"),
        ({"extra_scores": "wiac"}, "No score 'wiac'"),
        ({"extractors": "block99"}, "No extractor 'block99' .* There are: block2, block3"),
        ({"densities": "gausian"}, "No density 'gausian'"),
    ],
)
def test_what_cannot_work_is_named(settings, message, quick, photos):
    images = photos(3, 0)
    images[2] = 0
    with pytest.raises(NadsError, match=message):
        Detector(**quick | settings).fit(images)


def test_too_fine_a_scale_is_refused_with_the_finest_that_works(quick, photos):
    with pytest.raises(NadsError, match="Raise smallest_defect to 2,"):
        Detector(smallest_defect=1, **quick).fit(photos(1, 0, (1200, 1200)))


def test_a_member_that_was_edited_is_refused(run, tmp_path):
    spec = shutil.copytree(run / "detector", tmp_path / "copy") / "detector.json"
    stored = json.loads(spec.read_text())
    stored["ensembles"]["photo"]["members"][0]["extractor"] = "block99"
    spec.write_text(json.dumps(stored))
    with pytest.raises(NadsError, match="damaged"):
        Detector.load(spec.parent)
