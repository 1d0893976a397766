"""The files and the commands of docs/extending.md, as they are printed there."""

import csv
import io
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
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
    small = [f"--{key.replace('_', '-')}={value}" for key, value in tiny.items()]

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
    assert all(len(choice["values"]) == 10 for choice in spec.distribution.values())
    assert any("gelu-conv" in architecture.values() for architecture in spec.architectures)
    assert auroc(detector) > 0.9


def test_a_score_is_fitted_calibrated_and_needs_its_package(documented, tmp_path):
    detector, out = documented("score")
    written = np.array([float(row["score"]) for row in csv.DictReader(io.StringIO(out))])
    usual = detector.ensemble_.scorer.scores["pixels"]["two-sided"].state["usual"].item()
    likelihood = detector.score_samples("digits:test", "likelihood")
    np.testing.assert_allclose(written, np.abs(likelihood - usual), 1e-5)
    assert detector.p_values("digits:test@1-9", "two-sided").mean() < 0.15
    sys.path.remove(str(tmp_path / "site"))
    with pytest.raises(NadsError, match="No score 'two-sided' is installed"):
        Detector.load("runs/score")


def test_a_view_gets_flows_heat_and_a_part_in_the_default(documented):
    detector, _ = documented("view")
    spec = detector.ensemble_.spec
    assert spec.input.views["edges"].model_dump() == {
        "kind": "edges",
        "shape": (2, 8, 8),
        "spacing": 1.0,
    }
    assert (spec.default[0].view, spec.default[0].score) == ("edges", "local")
    assert detector.explain("digits:test@1").heat.shape[1:] == (8, 8)
    assert auroc(detector) > 0.9
