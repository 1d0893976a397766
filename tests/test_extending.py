"""The files and the commands of docs/extending.md, as they are printed there."""

import csv
import io
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import roc_auc_score

from nni_nads import Detector, NadsError
from nni_nads.data.reader import open_data

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


@pytest.fixture
def documented(tmp_path, monkeypatch, nads, tiny):
    """With the page's package installed, run its commands on the run of this name."""
    (site := tmp_path / "site/my_parts-1.dist-info").mkdir(parents=True)
    for code in blocks("python"):
        (site.parent / re.match(r"# (\S+)", code)[1]).write_text(code)
    groups = tomllib.loads(blocks("toml")[0])["project"]["entry-points"]
    lines = [f"[{g}]\n{k} = {v}" for g, entries in groups.items() for k, v in entries.items()]
    (site / "entry_points.txt").write_text("\n".join(lines))
    (site / "METADATA").write_text("Name: my-parts\nVersion: 1\n")
    monkeypatch.syspath_prepend(site.parent)
    monkeypatch.chdir(tmp_path)
    settings = tiny | {"member_steps": 100}
    small = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]

    def run(name):
        for _, *words in (line.split() for line in blocks("sh")[0].splitlines()):
            if f"runs/{name}" in words:
                code, out, messages = nads(*words, *small * (words[0] == "fit"))
                assert code == 0, messages
        return Detector.load(f"runs/{name}"), out

    return run


def auroc(detector):
    is_normal = open_data("digits:test").labels == 0
    return roc_auc_score(is_normal, detector.score_samples("digits:test"))


def test_an_operation_is_searched_and_stored(documented):
    detector, _ = documented("operation")
    spec = detector.ensemble_.spec.ensembles["pixels"]
    edges = [choice for label, choice in spec.distribution.items() if "_edge" in label]
    assert edges and all(len(choice["values"]) == 10 for choice in edges)
    assert any("gelu-conv" in flow.architecture.values() for flow in spec.members)
    assert auroc(detector) > 0.9


@pytest.mark.cpu
def test_a_score_is_fitted_calibrated_and_needs_its_package(documented, tmp_path):
    detector, out = documented("score")
    written = np.array([float(row["score"]) for row in csv.DictReader(io.StringIO(out))])
    centre = detector.ensemble_.scorer.ensembles["pixels"].scores["two-sided"].state["centre"]
    likelihood = detector.score_samples("digits:test", "likelihood")
    np.testing.assert_allclose(written, np.abs(likelihood - centre.item()), 1e-5)
    assert detector.p_values("digits:test@1-9", "two-sided").mean() < 0.15

    sys.path.remove(str(tmp_path / "site"))
    with pytest.raises(NadsError, match="No score 'two-sided' is installed"):
        Detector.load("runs/score")


def test_an_extractor_gets_flows_heat_and_a_part_in_the_default(documented):
    detector, _ = documented("flows")
    spec = detector.ensemble_.spec
    stored = {"kind": "steps", "shape": (2, 8, 8), "gain": 2.0}
    assert spec.input.extractors["steps"].model_dump() == stored
    assert (spec.default[0].ensemble, spec.default[0].score) == ("steps", "local")
    assert detector.explain("digits:test@1").heat.shape[1:] == (8, 8)
    assert auroc(detector) > 0.9


def test_an_extractor_and_a_density_join_ours(documented):
    detector, _ = documented("banks")
    added = detector.ensemble_.spec.patches.members[2:]
    assert [(m.extractor, m.density) for m in added] == [
        ("steps", "laplace"),
        ("steps", "gaussian"),
    ]
    assert auroc(detector) > 0.95


@pytest.mark.parametrize("shape", [(6,), (8, 8, 1), (96, 128, 1)], ids=["rows", "small", "photos"])
def test_all_three_work_on_every_kind_of_data(shape, documented, nads, tiny, toy_backbone):
    items = np.random.default_rng(0).normal(70, 8, (110, *shape)).astype(np.uint8)
    good, new = items[:100], items[100:]
    new[5:, : shape[0] // 3] = 255
    settings = tiny | {"members": 1, "depth": 1, "extra_scores": "two-sided"}
    settings |= {"features": toy_backbone, "size": 112} if shape[0] > 64 else {}
    Detector(out="run", extractors="steps", densities="laplace", **settings).fit(good)
    detector = Detector.load("run")
    assert (detector.ensemble_.spec.patches.members[-1].density, *detector.predict(new[5:])) == (
        "laplace",
        *[-1] * 5,
    )
    assert (detector.p_values(new[5:], "two-sided") <= 0.05).all()

    np.save("new.npy", new)
    assert nads("report", "run", "--outliers", "new.npy")[0] == 0
    page = Path("run/report.html").read_text()
    assert "steps" in page and "by the density laplace" in page and "two-sided" in page

    name, given = ("rows", new.astype(np.float32)) if len(shape) == 1 else ("images", new)
    detector.export("d.onnx", score := "two-sided" if shape[0] > 64 else "default")
    (served,) = onnxruntime.InferenceSession("d.onnx").run(["score"], {name: given})
    np.testing.assert_allclose(served, -detector.score_samples(new, score), 1e-2, 1e-2)
