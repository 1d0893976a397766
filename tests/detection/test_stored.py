"""Detectors that released versions saved."""

import json
from pathlib import Path

import numpy as np
import pytest

from nni_nads import Detector

STORED = sorted(Path(__file__).with_name("stored").glob("*"))


def assert_as_pinned(detector, folder):
    expected = json.loads((folder / "expected.json").read_text())
    items = np.array(expected.pop("items"), expected.pop("dtype"))
    if "heat" in expected:
        why = detector.explain(items)
        np.testing.assert_allclose(why.heat[:, ::16, ::16], expected.pop("heat"), 5e-3, 5e-3)
        assert why.nearest == expected.pop("nearest")
        np.testing.assert_allclose(detector.p_values(items), expected.pop("p_values"))
    for score, values in expected.items():
        # Members that nearly agree leave their variance to the CPU's rounding.
        rough = score in ("disagreement", "typicality", "default") and detector.features != "auto"
        tolerance = 5e-2 if rough else 2e-3
        actual = detector.score_samples(items, score)
        np.testing.assert_allclose(actual, values, tolerance, tolerance, err_msg=score)


@pytest.mark.parametrize("folder", STORED, ids=lambda p: p.name)
def test_detectors_of_every_released_format_score_as_they_did(folder, needs_backbone_of):
    needs_backbone_of(folder / "detector.json")
    assert_as_pinned(Detector.load(folder), folder)
