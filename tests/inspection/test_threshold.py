"""A threshold that holds on folders as they really are, on a toy backbone."""

import csv
import io
import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from nni_nads import Detector, NadsError
from nni_nads.data.reader import open_data
from nni_nads.inspection import screening
from nni_nads.inspection.member import stitched_maps
from nni_nads.inspection.words import in_words
from nni_nads.updating.update import update

SIZE = (64, 64)


@pytest.fixture(scope="module")
def fit(toy_backbone):
    settings = {"features": toy_backbone, "size": 168, "members": 1, "strategy": "fixed"}
    return lambda images, **changes: Detector(**settings | changes).fit(images)


def plain(count, seed):
    """Reddish noise."""
    return np.random.default_rng(seed).normal((110, 70, 50), 8, (count, *SIZE, 3)).astype(np.uint8)


def striped(count, seed):
    """Another product, whose photos differ far more from one another."""
    noise = np.random.default_rng(seed).normal((120, 170, 200), 14, (count, *SIZE, 3))
    return (noise - 60 * (np.arange(64)[:, None] % 8 < 4)).clip(0, 255).astype(np.uint8)


def marked(images, seed=None, colour=255):
    """At one place, or with a seed each at a place of its own."""
    images, rng = images.copy(), np.random.default_rng(seed)
    for image in images:
        top, left = (22, 33) if seed is None else 11 * rng.integers(5, size=2)
        image[top : top + 10, left : left + 10] = colour
    return images


def flagged(detector, images):
    return (detector.predict(images) == -1).mean()


def auroc(detector, good, bad):
    scores = detector.score_samples(np.concatenate([good, bad]))
    return roc_auc_score(np.repeat([1, 0], [len(good), len(bad)]), scores)


@pytest.fixture(scope="module")
def run(fit, tmp_path_factory):
    fit(plain(40, 0), out=(out := tmp_path_factory.mktemp("plain") / "run"))
    return out


@pytest.mark.parametrize("density", ["memory-bank", "gaussian"])
def test_every_photo_calibrates_and_the_rate_holds(density, fit):
    rates, fresh = [], plain(100, 99)
    for seed in range(3):
        detector = fit(plain(40, seed), densities=density, false_alarm_rate=0.2)
        assert len(detector.ensemble_.spec.calibration["default"]) == 40
        rates.append(flagged(detector, fresh))
    assert 0.12 < np.mean(rates) < 0.27  # were they scored as seen, nearly all would be flagged


def test_fit_and_info_state_the_range_to_expect(run, nads):
    facts = json.loads(nads("info", run, "--json")[1])
    assert (facts["calibration_groups"], facts["estimate"]) == (40, None)
    draws = np.sort(np.random.default_rng(0).random((20_000, 40)))[:, 1]  # 5% of 41 is about 2
    assert facts["expected_rate"] == pytest.approx(np.quantile(draws, [0.05, 0.95]), abs=0.003)


def test_bad_photos_among_the_good_are_named_and_left_out(fit, caplog):
    images = plain(40, 0)
    images[[7, 19]], images[30] = marked(images[[7, 19]], 1), 0
    detector = fit(images)
    assert set(detector.ensemble_.gallery.suspects[:3]) == {"7", "19", "30"}
    assert "Left 3 of the 40" in caplog.text and "about 7.5% of all good items" in caplog.text
    assert flagged(detector, marked(plain(20, 1), 2)) == 1 and flagged(detector, images[30:31]) == 1
    assert flagged(detector, plain(100, 2)) <= 0.12
    caplog.clear()
    assert len(fit(images, trust=["7", "19"]).ensemble_.spec.calibration["default"]) == 39
    assert "look defective: 30." in caplog.text


def test_defects_that_are_too_many_to_be_suspects_are_still_not_learned(fit, monkeypatch):
    def spoilt(images):
        colours = np.random.default_rng(0).integers(256, size=(len(images), 3))
        return np.concatenate([marked(images[[k]], k, colour) for k, colour in enumerate(colours)])

    images, good, bad = (
        np.concatenate([spoilt(plain(7, 0)), plain(33, 1)]),
        plain(9, 2),
        plain(7, 3),
    )

    def lead():
        detector = fit(images)
        return detector.score_samples(good).mean() - np.median(detector.score_samples(spoilt(bad)))

    screened = lead()
    monkeypatch.setattr(screening, "_DOUBTED_SHARE", 0)
    assert screened > 2 * lead()


def test_a_rare_variant_is_kept_and_bad_photos_beside_it_are_not(fit, run, caplog):
    images = plain(100, 0)
    images[:3], images[50] = marked(images[:3], colour=(0, 200, 0)), marked(images[50:51], 1)[0]
    detector = fit(images)
    assert "Left 1 of the 100" in caplog.text
    assert "3 photos share something rare" in caplog.text
    variants = marked(plain(20, 1), colour=(0, 200, 0))
    taught, untaught = (
        fitted.decision_function(variants) for fitted in (detector, Detector.load(run))
    )
    assert np.median(taught) > np.median(untaught) / 10 and taught.max() > 0 > untaught.max()
    assert flagged(detector, marked(plain(20, 1), 2)) == 1


def test_a_half_copied_photo_takes_its_share_of_the_rate_and_hides_no_defect(run, caplog):
    images, offsets = plain(30, 5), []
    for grey in (128, 255):
        images[0, 32:] = grey
        offsets.append((detector := Detector.load(run).calibrate(images)).offset_)
    assert offsets[0] == pytest.approx(offsets[1]) and "look defective: 0." in caplog.text
    assert flagged(detector, marked(plain(20, 1), 2)) == 1


def test_calibrate_counts_near_duplicates_once(run):
    shots = np.concatenate(
        [(gain * plain(19, 6)).astype(np.uint8) for gain in np.linspace(0.9, 1, 6)]
    )
    some = shots[np.arange(len(shots)) % 19 < 10]
    with pytest.raises(NadsError, match=r"at least 99 .* there are 19"):
        Detector.load(run).set_params(false_alarm_rate=0.01).calibrate(shots)
    assert "only 10 independent" in Detector.load(run).calibrate(some).ensemble_.spec.estimate.note
    assert Detector.load(run).calibrate(shots).p_values(marked(plain(1, 1))) == pytest.approx(0.05)


def test_each_of_two_products_keeps_its_rate_and_its_recall(fit, run, nads, tmp_path):
    both = fit(
        np.concatenate([plain(40, 0), striped(25, 0)]), false_alarm_rate=0.1, out=tmp_path / "run"
    )
    faint = marked(plain(40, 2), 1, colour=(138, 70, 50))
    mixed, alone = (auroc(fitted, plain(40, 1), faint) for fitted in (both, Detector.load(run)))
    assert mixed > alone - 0.03 > 0.8
    assert flagged(both, marked(plain(20, 1), 2)) == 1
    for kind, images in enumerate([plain(100, 3), striped(100, 3)], 1):
        found = both.inspect(images)
        assert (found.kind == kind).all() and 0.02 <= found.outlier.mean() <= 0.22
        assert np.array_equal(found.outlier, found.p_value <= 0.1)
    third = both.inspect(plain(2, 4)[..., [1, 0, 2]])
    assert third.outlier.all() and third.cause == ["of no known kind"] * 2

    np.save(new := tmp_path / "new.npy", np.concatenate([plain(1, 5), striped(1, 5)]))
    rows = csv.DictReader(io.StringIO(nads("score", tmp_path / "run", new)[1]))
    assert [row["kind"] for row in rows] == ["1", "2"]
    with pytest.raises(NadsError, match="None of the items is of kind 2"):
        both.calibrate(plain(30, 6))


def bottles(count, seed, is_wrong=False):
    """Two kinds of juice, each with a label of its own."""
    images, kinds = plain(count, seed), np.arange(count) % 2
    images[kinds == 1, :10, :, 1] += 40
    images[kinds != is_wrong, 44:54, 20:40, 2] += 40
    return images


def test_a_rough_product_in_the_folder_does_not_blind_the_template_to_a_rigid_one(fit, tmp_path):
    blotches = np.random.default_rng(0).integers(-50, 50, (30, 4, 4, 1)).repeat(16, 1).repeat(16, 2)
    rough = (striped(30, 0) + blotches).clip(0, 255).astype(np.uint8)
    detector = fit(np.concatenate([bottles(24, 0), rough]), members=2)
    assert detector.ensemble_.scorer.kind_count == 2
    assert auroc(detector, bottles(20, 1), bottles(20, 2, is_wrong=True)) == 1

    stamped = marked(bottles(12, 3), colour=(60, 70, 50))
    assert flagged(detector, stamped) == 1
    detector.save(tmp_path / "old")  # false alarms are corrected in their own kind's unit too
    update(tmp_path / "old", tmp_path / "new", open_data(stamped[:6]), None)
    assert flagged(Detector.load(tmp_path / "new"), stamped[6:]) < 0.5


def test_a_product_of_many_sizes_does_not_blur_the_template_of_a_rigid_one(fit):
    rough = [photo[: 34 + k % 10 * 2] for k, photo in enumerate(striped(30, 0))]
    detector = fit([*rough, *bottles(24, 0)], members=2).ensemble_
    tiling, colour = detector.spec.tiling, detector.scorer.members[1]
    cells = detector.spec.input.extractors["colour"].for_scale(168).cells
    assert list(colour.template.mean.shape[2:]) == (cells * tiling.grid(SIZE, 168)).tolist()


def test_each_kind_has_one_centre_under_a_member_that_pools_by_contrast(fit):
    detector = fit(np.concatenate([plain(30, 0), striped(20, 0)]), members=3).ensemble_
    member, kinds = detector.scorer.members[0], detector.scorer.kinds
    assert member.spec.pooling.kind == "contrast"
    batches = detector.batches(open_data(striped(10, 1)))
    nll = np.mean(
        [stitched_maps([member], batch.features)[0].nll.mean().item() for batch in batches]
    )
    gain, offset = kinds.levels[1, 2]
    assert abs(member.standardised(gain * nll + offset)) < 0.3


def test_ordinary_pieces_in_a_wrong_combination_are_flagged(fit):
    good, wrong = bottles(40, 1), bottles(20, 2, is_wrong=True)
    with_template, without = (fit(bottles(40, 0), members=count) for count in (2, 1))
    assert flagged(with_template, wrong) == 1 and flagged(with_template, good) <= 0.15
    assert auroc(without, good, wrong) < 0.8
    of_noise = fit(plain(20, 0), members=2)
    weights = [
        fitted.ensemble_.spec.patches.members[1].weight for fitted in (of_noise, with_template)
    ]
    assert weights[0] == 0.05 and weights[1] > 0.15


def test_a_template_that_explains_only_shading_has_no_say(fit):
    slopes = np.random.default_rng(0).uniform(-1, 1, (2, 30, 1, 1, 1))
    rows, columns = np.mgrid[-32:32, -32:32][..., None]
    shaded = 40 + plain(30, 0) + slopes[0] * rows + slopes[1] * columns
    spec = fit(shaded.astype(np.uint8), members=2).ensemble_.spec
    assert (
        spec.patches.members[1].weight < 0.1
        and "next to no weight" in in_words(spec.patches, spec.input)[-1]
    )


def test_a_flagged_photo_has_a_mask_or_a_cause(run):
    images = np.concatenate([plain(60, 7), marked(plain(20, 8), 1, colour=(135, 70, 50))])
    found = Detector.load(run).set_params(false_alarm_rate=0.5).inspect(images)
    has_mask, has_cause = found.mask.any((1, 2)), np.array([bool(cause) for cause in found.cause])
    assert np.array_equal(has_mask | has_cause, found.outlier)
    assert has_mask[60:].mean() > 0.8 and found.outlier[:60].sum() > 15


@pytest.mark.parametrize(
    ("change", "cause", "advice"),
    [
        (lambda x: x // 40, "black", "are black"),
        (lambda x: 250 + x // 40, "blown out", "are blown out"),
        (lambda x: 0 * x + np.uint8([110, 70, 50]), "empty", "are empty"),
        (lambda x: x[..., ::-1], "red and blue swapped", "convert it to RGB"),
        (lambda x: x // 2, "darker", "Check the light"),
    ],
)
def test_a_cameras_fault_is_flagged_and_named(change, cause, advice, run, nads, tmp_path):
    np.save(tmp_path / "new.npy", change(plain(3, 9)))
    _, out, messages = nads("score", run, tmp_path / "new.npy", "--json")
    items = json.loads(out)["items"]
    assert [(item["outlier"], item["cause"], item["boxes"]) for item in items] == [
        (True, cause, [])
    ] * 3
    assert "This is the camera" in messages and advice in messages


def test_a_blank_frame_never_passes_whatever_the_members_say(run, monkeypatch):
    detector = Detector.load(run)
    for member in detector.ensemble_.scorer.members:
        member.density.scaling.zero_()  # it finds nothing odd
    assert detector.predict(np.concatenate([marked(plain(1, 1)), plain(1, 1) // 40])).tolist() == [
        1,
        -1,
    ]


def test_any_rate_can_be_set_that_the_photos_can_show(run, nads, tmp_path):
    code, told, _ = nads("calibrate", run, "--false-alarm-rate", 0.3, "--out", tmp_path)
    assert code == 0 and "With 40 independent ones" in told
    assert 0.15 < flagged(Detector.load(tmp_path), plain(100, 1)) < 0.45
    code, _, messages = nads("calibrate", tmp_path, "--false-alarm-rate", 0.01)
    assert code == 1 and "Ask for 0.025 or more" in messages


def test_a_recall_sets_the_threshold_and_says_what_it_costs(run, nads, tmp_path):
    def faint(count, seed):
        images = plain(count, seed).astype(int)
        images[:, 22:32, 33:43, 0] += 24
        return images.astype(np.uint8)

    np.save(bad := tmp_path / "bad.npy", faint(60, 1))
    before = flagged(Detector.load(run), faint(100, 2))
    code, told, messages = nads(
        "calibrate", run, "--recall", 0.8, "--defects", bad, "--out", tmp_path / "d"
    )
    assert code == 0, messages
    assert "expect at least" in told and "expect between" in told
    detector = Detector.load(tmp_path / "d")
    assert max(before, 0.68) < flagged(detector, faint(100, 2)) < 0.92
    assert flagged(detector, plain(100, 3)) == pytest.approx(detector.false_alarm_rate, abs=0.15)

    np.save(bad, plain(30, 4))
    assert (
        "score as good ones do"
        in nads("calibrate", tmp_path / "d", "--recall", 0.9, "--defects", bad)[2]
    )


def test_a_useless_threshold_is_said_to_be_with_the_photos_that_cause_it(fit, caplog):
    images = plain(20, 0)
    images[3, :32] = 255
    fit(images, trust="3", defects=marked(plain(5, 1), 1, colour=(135, 70, 50)))
    assert "100% of the known defects" in caplog.text and "such as 3," in caplog.text
