import json
from pathlib import Path

import numpy as np
import pytest
import torch

from nni_nads import NadsError
from nni_nads.comparison.entries import compare
from nni_nads.comparison.grid import Comparison
from nni_nads.data.reader import open_data
from nni_nads.evaluation import densenet
from nni_nads.evaluation.synthetic_outliers import synthetic_outliers

baselines = pytest.importorskip("nni_nads.evaluation.baselines")

SIZES = densenet.Sizes(depth=1, member_steps=40, batch_size=16)


def digits(text):
    source = open_data(text)
    return source.read(range(len(source)), source.shape).values, torch.tensor(source.labels)


def training(checkpoint, exposure=None):
    torch.manual_seed(0)
    model = densenet.build(1, 2, SIZES.depth)
    return model, baselines.train(model, *digits("digits:train@0-1"), exposure, SIZES, checkpoint)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model, rounds = training(tmp_path_factory.mktemp("classifier") / "checkpoint")
    assert [step for step, _ in rounds][-1] == SIZES.member_steps
    return model


def test_the_paper_preset_is_densenet_bc_100():
    model = densenet.build(3, 10, densenet.SIZES["paper"].depth)
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(8e5, abs=5e4)


def test_training_learns_and_resumes_exactly(classifier, tmp_path):
    assert baselines.accuracy(classifier, *digits("digits:test@0-1")) > 0.95
    next(training(tmp_path / "checkpoint")[1])
    resumed, rounds = training(tmp_path / "checkpoint")
    assert len(list(rounds)) == 9
    torch.testing.assert_close(resumed.state_dict(), classifier.state_dict())


def test_exposure_makes_the_model_unsure_of_such_outliers(classifier, tmp_path):
    exposed, rounds = training(tmp_path / "checkpoint", digits("digits:train@7")[0])
    list(rounds)
    sevens = digits("digits:test@7")[0]
    plain, unsure = (
        -baselines.scores(baselines.MaxSoftmax(model), sevens).mean()
        for model in (classifier, exposed)
    )
    assert unsure < 0.7 < plain


def test_odin_is_its_formula(classifier):
    images = digits("digits:test@0-3")[0][:20]
    x = (images / 255).requires_grad_()
    (gradient,) = torch.autograd.grad((classifier(x) / 10).log_softmax(1).amax(1).sum(), x)
    expected = -(classifier(x + 0.02 * gradient.sign()) / 10).softmax(1).amax(1)
    odin = baselines.ODIN(classifier, eps=0.02, temperature=10)
    assert baselines.scores(odin, images) == pytest.approx(expected.tolist(), abs=1e-5)


def test_synthetic_outliers_all_differ_from_their_images():
    images = digits("digits:test")[0]
    assert (synthetic_outliers(images, torch.Generator()) != images).flatten(1).any(1).all()


def test_no_baseline_learns_from_the_test_outliers(small, tmp_path):
    def run(name, **changes):
        values = small | {"out": tmp_path / name, "seeds": 1} | changes
        compare(Comparison.parse({"methods": "odin,max-softmax"} | values, Path.cwd()))
        return json.loads((tmp_path / name / "odin/seed-0/metrics.json").read_text())

    first, second = run("a"), run("b", outliers="digits:test@7-9")
    assert first["classifier"] == second["classifier"] and "temperature" in first["classifier"]

    np.save(tmp_path / "copies.npy", digits(small["outliers"])[0])
    with pytest.raises(NadsError, match="a test outlier"):
        run("c", methods="outlier-exposure", auxiliary=str(tmp_path / "copies.npy"))
    with pytest.raises(NadsError, match="started with auxiliary=None"):
        run("a", auxiliary=str(tmp_path / "copies.npy"))
    with pytest.raises(NadsError, match="at least two classes"):
        run("d", data=str(tmp_path / "copies.npy"))
