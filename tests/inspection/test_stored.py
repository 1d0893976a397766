"""Finished runs on photos that released versions left."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from nni_nads import Detector
from nni_nads.data.cloth import cloth
from nni_nads.data.reader import open_data
from nni_nads.pipeline.stages import fit
from nni_nads.run.folder import Run
from nni_nads.updating.update import update

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(
    "folder",
    [*sorted(STORED.glob("*-finished")), STORED / "format-4-updated"],
    ids=lambda p: p.name,
)
def test_a_finished_run_scores_as_it_did_and_takes_defects(folder, needs_backbone_of, tmp_path):
    needs_backbone_of(folder / "plan.json")
    run, expected = (
        shutil.copytree(folder, tmp_path / "run"),
        (folder / "expected.json").read_text(),
    )
    expected, good = json.loads(expected), cloth("good")[:, :64, :64]
    fit(Run.open(run), open_data(cloth("train")[:12, :64, :64]))  # must leave what updates need
    np.testing.assert_allclose(Detector.load(run).score_samples(good[:4]), expected["scores"], 1e-2)

    update(run, tmp_path / "next", None, open_data(good[4:24] // 2))
    again = Detector.load(tmp_path / "next")
    assert (again.predict(good[30:50]) == -1).sum() <= 6
    assert (again.predict(good[24:30] // 2) == -1).sum() >= 4
    assert again.explain(cloth("train")[3:4, :64, :64]).nearest[0][0] == "3"


@pytest.mark.parametrize("folder", sorted(STORED.glob("*-in-*")), ids=lambda p: p.name)
def test_a_half_done_run_ends_as_it_would_have(folder, needs_backbone_of, tmp_path):
    needs_backbone_of(folder / "plan.json")
    run = Run.open(shutil.copytree(folder, tmp_path / "run"))
    fit(run, open_data(cloth("train")[:80, :48, :48]))
    detector, expected = (
        Detector.load(run.folder),
        json.loads((folder / "expected.json").read_text()),
    )
    scores = detector.score_samples(cloth("defects")[:6, :48, :48])
    if folder.name == "format-4-in-member":  # its template is yet to be fitted, and now registers
        np.testing.assert_allclose(scores, expected["scores"], atol=0.05)
    else:  # in format 2 fewer photos trained, and a search that had not ended is not taken up
        assert np.corrcoef(scores, expected["scores"])[0, 1] > 0.95
