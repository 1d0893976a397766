"""Detectors that released versions saved."""

import json
import shutil
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import BaseModel

from nni_nads import Detector, NadsError, extractors, scores
from nni_nads.detection import storage

STORED = sorted(Path(__file__).with_name("stored").glob("*"))


def pin_the_rounding(detector):
    """Its flows on the map agree but for rounding, which its typicality magnifies. Each CPU rounds
    in its own way, so this puts in what the one that made the pins did.
    """

    def as_pinned(ensemble, outputs, evidence):
        first, second = evidence.log_likelihoods.T
        assert (first - second).abs().max() < 5e-3
        gap = first.new_tensor([0, 9, 2, 2]) * 2**-15
        return evidence._replace(log_likelihoods=torch.stack([first, first + gap], dim=1))

    detector.ensemble_.scorer.ensembles["map"].register_forward_hook(as_pinned)


def assert_as_pinned(detector, folder):
    expected = json.loads((folder / "expected.json").read_text())
    items = np.array(expected.pop("items"), expected.pop("dtype"))
    if "heat" in expected:
        why, heat = detector.explain(items), expected.pop("heat")
        if folder.name == "format-2-region-updated":
            del expected["local"]  # no release wrote its formula of heat
        else:
            np.testing.assert_allclose(why.heat[:, ::16, ::16], heat, 5e-3, 5e-3)
        assert why.nearest == expected.pop("nearest", why.nearest)
    if "p_values" in expected:
        np.testing.assert_allclose(detector.p_values(items), expected.pop("p_values"), atol=3e-3)
    if "predict" in expected:
        found = detector.inspect(items)
        assert detector.predict(items).tolist() == expected.pop("predict")
        assert (found.cause, found.kind.tolist()) == (expected.pop("cause"), expected.pop("kind"))
    if folder.name == "format-1-dinov2":
        pin_the_rounding(detector)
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


@pytest.mark.parametrize(
    "name", ["format-1-pixels", "format-1-rows", "format-2-whole-updated", "format-3-rows"]
)
def test_an_old_detector_is_saved_anew_and_calibrated_in_place(name, tmp_path):
    folder = STORED[0].with_name(name)
    Detector.load(folder).save(tmp_path / "anew", with_gallery=True)
    assert_as_pinned(Detector.load(tmp_path / "anew"), folder)

    copy = shutil.copytree(folder, tmp_path / "copy")
    Detector.load(copy).set_params(false_alarm_rate=0.25).save(copy)
    assert Detector.load(copy).false_alarm_rate == 0.25
    assert_as_pinned(Detector.load(copy), folder)


def test_new_defaults_and_new_scores_change_no_stored_detector(monkeypatch, needs_backbone_of):
    folder = STORED[0].with_name("format-1-dinov2")
    needs_backbone_of(folder / "detector.json")

    class Wider(scores.Local):
        share: float = 0.5

    class Deeper(extractors.BackboneMap):
        depth: float = 1.0

    monkeypatch.setattr(scores, "_OURS", {"new": Wider} | scores._OURS | {"local": Wider})
    monkeypatch.setitem(extractors._OURS, "map", Deeper)
    assert_as_pinned(Detector.load(folder), folder)


def test_a_detector_records_its_origin_and_every_parameter(digits_run):
    stored = json.loads((digits_run / "detector/detector.json").read_text())
    assert stored["version"] == version("nni-nads")
    assert (datetime.now(UTC) - datetime.fromisoformat(stored["fitted"])).days == 0
    pixels = {"kind": "pixels", "shape": [1, 8, 8], "bits": 4, "compared_side": 16}
    assert stored["input"]["extractors"]["pixels"] == pixels
    assert stored["ensembles"]["pixels"]["scores"]["local"] == {"kind": "local", "share": 0.01}


@pytest.mark.parametrize("change", [{"shape": [1, 16, 16]}, {"bits": 3}])
def test_an_old_detector_that_was_edited_is_refused(change, tmp_path):
    path = shutil.copytree(STORED[0].with_name("format-1-pixels"), tmp_path / "d") / "detector.json"
    stored = json.loads(path.read_text())
    (stored["input"] if "shape" in change else stored["ensembles"]["pixels"]).update(change)
    path.write_text(json.dumps(stored))
    with pytest.raises(NadsError, match=f"damaged at .*{next(iter(change))}"):
        Detector.load(path.parent)


def unset_fields(value, path=""):
    """The places at which a model took a default."""
    if isinstance(value, BaseModel):
        yield from (
            f"{path}.{name}" for name in type(value).model_fields.keys() - value.model_fields_set
        )
        value = {name: getattr(value, name) for name in value.model_fields_set}
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in children:
        yield from unset_fields(child, f"{path}.{key}")


LAST_RELEASE = [folder for folder in STORED if folder.name.startswith(("format-4", "format-5"))]


@pytest.mark.parametrize("folder", LAST_RELEASE, ids=lambda p: p.name)
def test_no_number_of_an_old_detector_follows_a_default(folder):
    assert set(unset_fields(storage.load(folder).spec)) <= {
        ".defect_keys",
        ".neighbour_scaling",
        ".input.backbone.packed",
    }


@pytest.mark.parametrize("folder", LAST_RELEASE, ids=lambda p: p.name)
def test_no_constant_of_the_code_decides_a_stored_detectors_verdicts(
    folder, monkeypatch, needs_backbone_of
):
    needs_backbone_of(folder / "detector.json")
    Detector.load(folder)  # which imports all that scores
    parts = ("inspection", "detection", "densities", "extractors", "scores", "method")
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(f"nni_nads.{part}" for part in parts)) and not name.endswith(
            "drift"
        ):  # which only gives advice
            for key, value in vars(module).items():
                if key.isupper() and key != "FORMAT" and type(value) in (int, float):
                    monkeypatch.setattr(module, key, 2 * value)
    assert_as_pinned(Detector.load(folder), folder)


def test_every_field_but_the_rate_and_the_settings_is_hashed(digits_run, tmp_path):
    path = shutil.copytree(digits_run / "detector", tmp_path / "copy") / "detector.json"
    stored = json.loads(path.read_text())
    edits = {
        "left_out": 3,
        "lowest_rate": 0.001,
        "cross_fitted": True,
        "accepted_figures": {"red": [0]},
    }
    edits |= {"calibration_groups": [0] * len(stored["calibration_groups"]), "sha256": None}
    edits |= {"frame_limits": stored["frame_limits"] | {"blank": 99}, "figures": {}}
    for key, value in edits.items():
        path.write_text(json.dumps(stored | {key: value}))
        with pytest.raises(NadsError, match="has been edited"):
            Detector.load(path.parent)
    path.write_text(json.dumps(stored | {"false_alarm_rate": 0.2}))
    assert Detector.load(path.parent).false_alarm_rate == 0.2
