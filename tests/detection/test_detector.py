import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone, is_outlier_detector
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import TensorDataset

from nni_nads import Detector, NadsError
from nni_nads.common import hardware
from nni_nads.data.reader import open_data
from nni_nads.flow.quantisation import dequantise

SCORES = ["default", "likelihood", "waic", "disagreement", "typicality", "local"]


@pytest.fixture(scope="module")
def detector(digits_run):
    return Detector.load(digits_run)


@pytest.fixture(scope="module")
def images():
    return open_data("digits:test").read(range(300), (1, 8, 8)).values


def test_it_tells_other_digits_apart(detector):
    normal, other = (detector.score_samples(f"digits:test@{digits}") for digits in ("0-1", "2-9"))
    assert (normal[:, None] > other).mean() > 0.9


def test_simple_images_are_caught_where_likelihood_fails(tiny):
    def noise(deviation, seed):
        return np.random.default_rng(seed).normal(128, deviation, (300, 8, 8)).astype(np.uint8)

    detector = Detector(features="none", **tiny).fit(noise(30, 0))
    images, is_normal = np.concatenate([noise(30, 1), noise(8, 2)]), np.repeat([1, 0], 300)
    auroc = {s: roc_auc_score(is_normal, detector.score_samples(images, s)) for s in SCORES}
    assert auroc["likelihood"] < 0.01  # the flat images are the likelier ones
    assert auroc["typicality"] > 0.99
    assert auroc["default"] > 0.97


def test_each_members_log_likelihoods_are_densities_of_pixels_from_0_to_1(detector, images):
    ensemble = detector.ensemble_.scorer.ensembles["pixels"]
    x = (images.to(ensemble.noise.device) // 16 + ensemble.noise) / 16
    with hardware.full_float32():
        expected = np.stack([flow(x).cpu() for flow in ensemble.members], 1)
    assert detector.log_likelihoods(images).keys() == {"pixels"}
    assert detector.log_likelihoods(images)["pixels"] == pytest.approx(expected, rel=1e-4, abs=1e-2)


def test_scores_follow_their_formulas(detector, images):
    ensemble = detector.ensemble_.scorer.ensembles["pixels"]
    noise = ensemble.noise
    x = dequantise(images.to(noise.device), noise, 4)
    with hardware.full_float32():
        log_p = np.stack([flow(x).cpu().double() for flow in ensemble.members])
    expected = {
        "likelihood": log_p.mean(0),
        "waic": log_p.mean(0) - log_p.var(0),
        "disagreement": -log_p.var(0),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(detector.score_samples(images, name), values, 1e-3, 1e-2)


@pytest.mark.parametrize("score", SCORES)
def test_a_score_depends_on_neither_batch_nor_order_nor_call(detector, images, score):
    whole = detector.score_samples(images, score)
    assert np.array_equal(detector.score_samples(images, score), whole)
    np.testing.assert_allclose(
        detector.score_samples(images.flip(0), score)[::-1], whole, 1e-3, 1e-3
    )
    np.testing.assert_allclose(detector.score_samples(images[7:8], score), whole[7:8], 1e-3, 1e-3)


def test_every_kind_of_input_gives_the_same_scores(detector, images, tmp_path):
    grey = images[:5, 0].numpy()
    pictures = [Image.fromarray(image) for image in grey]
    for i, picture in enumerate(pictures):
        picture.save(tmp_path / f"{i}.png")
    expected = detector.score_samples(images[:5])
    dataset = TensorDataset(images[:5], torch.zeros(5))
    for data in (
        grey,
        grey[..., None] / 255,
        pictures,
        tmp_path,
        sorted(tmp_path.iterdir()),
        dataset,
    ):
        np.testing.assert_array_equal(detector.score_samples(data), expected)


def test_scikit_learns_conventions(detector, images):
    decision = detector.decision_function(images)
    np.testing.assert_allclose(decision, detector.score_samples(images) - detector.offset_)
    assert np.array_equal(detector.predict(images) == -1, decision < 0)
    assert np.array_equal(decision < 0, detector.p_values(images) <= 0.05)
    copy = clone(detector).set_params(members=7, seed=3)
    assert is_outlier_detector(copy)
    assert copy.get_params() == detector.get_params() | {"members": 7, "seed": 3}
    with pytest.raises(NotFittedError):
        copy.predict(images)
    with pytest.raises(NadsError, match="Did you mean 'members'"):
        copy.set_params(memebers=2)


def test_rows_in_a_pipeline_and_a_flow_beats_its_gaussian(tiny):
    # Normal rows lie on a parabola; the outliers have the same columns, paired at random.
    rng = np.random.default_rng(0)
    t = rng.normal(size=1500)
    rows = np.stack([t, t**2 + 0.1 * rng.normal(size=1500)], axis=1) * [1, 1000]
    shuffled = np.stack([rows[1000:, 0], rng.permutation(rows[1000:, 1])], axis=1)
    settings = tiny | {"members": 1, "depth": 4, "member_steps": 200, "learning_rate": 0.01}
    pipeline = make_pipeline(StandardScaler(), Detector(**settings)).fit(rows[:1000])
    scores = pipeline.score_samples(np.concatenate([rows[1000:], shuffled]))
    assert roc_auc_score(np.repeat([1, 0], 500), scores) > 0.7  # a Gaussian gives 0.5
    assert pipeline.predict([[np.nan, 0.0], [0.0, 0.0], [1e30, 0.0]]).tolist() == [-1, 1, -1]


def test_recalibration_changes_p_values_and_not_scores(digits_run, images, tmp_path):
    detector = Detector.load(digits_run)
    before = detector.score_samples(images)
    with pytest.raises(NadsError, match="at least 19"):
        detector.calibrate(images[:5])
    detector.set_params(false_alarm_rate=0.01).calibrate(images[:199]).save(tmp_path)
    loaded = Detector.load(tmp_path)
    assert np.array_equal(loaded.score_samples(images), before)
    assert (loaded.predict(images[:199]) == -1).sum() == 1


def test_the_nearest_normal_item_of_a_training_item_is_itself(detector):
    source = open_data("digits:train@0-1")
    name = detector.ensemble_.gallery.references[3]
    explanation = detector.explain(source.subset([list(source.names).index(name)]))
    assert explanation.nearest[0][0] == name
    assert explanation.heat.shape == (1, 8, 8)


@pytest.mark.skipif(not hardware.has_bfloat16(), reason="no native bfloat16")
@pytest.mark.parametrize("kernel", [False, True])
def test_bfloat16_keeps_the_ranking(kernel, digits_run, images, detector):
    half = Detector.load(digits_run)
    half.ensemble_.scorer.flows["pixels"].is_bfloat16 = True
    for flow in half.ensemble_.scorer.flows["pixels"].members:
        flow.accelerate(kernel=kernel)
    scores = [d.score_samples(images, "likelihood") for d in (detector, half)]
    assert not np.array_equal(*scores)
    assert np.corrcoef(np.argsort(np.argsort(scores)))[0, 1] > 0.999


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_scoring_imports_neither_nni_nor_lightning(digits_run):
    modules = run_python(
        "import sys, nni_nads.cli, nni_nads.serving.scoring; from nni_nads import Detector;"
        f"Detector.load({str(digits_run)!r}).predict('digits:test'); print(*sys.modules)"
    ).split()
    assert "torch" in modules
    assert not {"nni", "pytorch_lightning", "search_spaces"} & set(modules)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("detector.json", lambda b: b[:100], "detector.json is damaged"),
        ("detector.json", lambda b: b.replace(b'"format": 7', b'"format": 99'), "newer"),
        ("detector.json", lambda b: b.replace(b'"ensembles"', b'"other"'), "damaged at ensembles"),
        ("detector.json", lambda b: b.replace(b'"width": 16', b'"width": 8'), "been edited"),
        ("detector.json", lambda b: b.replace(b'"bits": 4', b'"bits": 8'), "been edited"),
        ("detector.json", lambda b: b.replace(b"   8,", b"   16,", 1), "been edited"),
        ("detector.json", lambda b: b.replace(b'"kind": "waic"', b'"kind": "x"'), "No score 'x'"),
        ("detector.json", lambda b: b.replace(b'"share"', b'"part"'), "damaged at ensembles"),
        ("weights.safetensors", lambda b: b[:-9], "damaged"),
        ("weights.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "its hash"),
    ],
)
def test_a_damaged_or_newer_detector_is_refused(digits_run, tmp_path, file, change, message):
    folder = shutil.copytree(digits_run / "detector", tmp_path / "copy")
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(NadsError, match=message):
        Detector.load(folder)
