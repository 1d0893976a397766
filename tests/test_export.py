"""Exports, served with nothing of this package, and detectors that carry their backbone."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from nni_nads import Detector
from nni_nads.serving.graph import geometry
from nni_nads.serving.graph.builder import Builder
from nni_nads.signatures import check_replaceable
from nni_nads.views import optics

STORED = Path(__file__).parent / "detection/stored"
SERVER = """
import importlib.util, sys, numpy, onnxruntime
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("nni_nads")
session = onnxruntime.InferenceSession(sys.argv[1])
names = [output.name for output in session.get_outputs()]
for path in sys.argv[2:]:
    results = session.run(names, dict(numpy.load(path)))
    numpy.savez(path, **dict(zip(names, results)))
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Of a venv that has ONNX Runtime and numpy alone."""
    venv.create(folder := tmp_path_factory.mktemp("venv"), symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for module in (np, onnxruntime):
        home = Path(module.__file__).parent
        for part in (home, *home.parent.glob(f"{home.name}.libs")):
            (packages / part.name).symlink_to(part)
    return folder / "bin/python"


@pytest.fixture
def assert_served_alike(bare_python, tmp_path):
    def check(detector, batches):
        detector.export(model := tmp_path / "d.onnx")
        assert str(Path(__file__).parents[1]).encode() not in model.read_bytes()
        check_replaceable(model)
        paths = [tmp_path / f"{k}.npz" for k in range(len(batches))]
        for path, batch in zip(paths, batches, strict=True):
            np.savez(path, **{"rows" if batch.ndim == 2 else "images": batch})
        subprocess.run([bare_python, "-I", "-c", SERVER, model, *paths], check=True, cwd=tmp_path)
        normal = detector.ensemble_.calibration()
        for path, batch in zip(paths, batches, strict=True):
            served, found = np.load(path), detector.inspect(batch)
            np.testing.assert_allclose(served["score"], found.score, 1e-4, 0.01 * normal.std())
            np.testing.assert_allclose(served["p_value"], found.p_value, 0, 1.01 / len(normal))
            assert np.median(np.abs(served["p_value"] - found.p_value)) == 0
            assert ("heat" in served) == (found.heat is not None)
            if found.heat is not None:
                np.testing.assert_allclose(served["heat"], found.heat, 1e-3, 0.05)

    return check


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def pinned(name):
    expected = json.loads((STORED / name / "expected.json").read_text())
    return Detector.load(STORED / name), np.array(expected["items"], expected["dtype"])


def test_onnx_of_the_first_release_on_pixels(assert_served_alike):
    detector, items = pinned("format-1-pixels")
    larger = np.array([Image.fromarray(x).resize((21, 30)) for x in items])
    many = [np.resize(items, (n, *items.shape[1:])) for n in (1, 26, 100, 300)]
    assert_served_alike(detector, [*many, larger, larger[..., :1], noise(2, 5, 7, 3)])


def test_the_docs_snippet_switches_telemetry_off_before_the_import():
    page = (Path(__file__).parents[1] / "docs/serving.md").read_text()
    snippet = page.split("```python")[1]
    assert snippet.index('["ORT_DISABLE_TELEMETRY"] = "1"') < snippet.index("import onnxruntime")


def test_onnx_of_rows(assert_served_alike):
    detector, _ = pinned("format-1-rows")
    rows = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
    rows[3] *= 300  # far enough for a sigmoid to round to zero
    rows[5, 1] = np.nan
    assert_served_alike(detector, [rows[:1], rows])


def test_onnx_resizes_tiles_and_stitches(assert_served_alike, toy_backbone, tmp_path):
    photos = noise(3, 200, 260, 1)
    Image.fromarray(noise(9, 11) > 30).save(region := tmp_path / "region.png")
    sizes = {"members": 2, "smallest_defect": 2, "region": str(region)}
    detector = Detector(features=toy_backbone, **sizes).fit(photos)
    inspection = detector.ensemble_.spec.inspection
    assert len(inspection.wanted) == 2
    assert len(inspection.optics.tiles((200, 260), inspection.optics.finest)) > 4
    odd = [noise(1, 2000, 1700, 3), noise(1, 5, 90, 3), noise(3, 200, 260, 1)[::-1, ::-1]]
    assert_served_alike(detector.set_params(false_alarm_rate=0.1), odd)
    facts = onnxruntime.InferenceSession(tmp_path / "d.onnx").get_modelmeta().custom_metadata_map
    assert "threshold is an estimate" in facts["estimate"] and facts["false_alarm_rate"] == "0.1"
    assert facts["backbone"].startswith(f"Backbone: {Path(toy_backbone).name}\nLicence: ")


@pytest.mark.parametrize("as_pillow", [False, True])
def test_resizing_in_the_graph_is_exact(as_pillow):
    graph = Builder()
    image, size = graph.input("image", np.uint8, ["h", "w", 3]), graph.input("size", float, [2])
    result = geometry.resized(image, [graph.Gather(size, k) for k in (0, 1)], as_pillow)
    model = graph.model({"out": (result, np.uint8, ["a", "b", "c"])})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for old, new in np.random.default_rng(0).geometric(0.01, (30, 2, 2)).tolist():
        pixels = noise(*old, 3)
        (actual,) = session.run(None, {"image": pixels, "size": np.array(new, float)})
        if as_pillow:
            expected = Image.fromarray(pixels).resize(new[::-1], Image.Resampling.BICUBIC)
        else:
            batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
            expected = optics.resized(batch, new)[0].permute(1, 2, 0)
        np.testing.assert_array_equal(actual, expected)


def test_a_program_gives_heat_on_request_at_any_batch_size(nads, digits_run, tmp_path):
    assert nads("export", digits_run, "--out", tmp_path / "d.pt2", "--heat")[0] == 0
    served, detector = torch.export.load(tmp_path / "d.pt2").module(), Detector.load(digits_run)
    for count in (1, 26, 100):
        images = noise(count, 1, 8, 8) // 4
        (score, _, heat), found = served(torch.from_numpy(images)), detector.inspect(images)
        np.testing.assert_allclose(score, found.score, 1e-3, 1e-3)
        np.testing.assert_allclose(heat, found.heat, 1e-3, 1e-3)


def test_an_unknown_extension_is_refused(nads, digits_run, tmp_path):
    code, _, messages = nads("export", digits_run, "--out", tmp_path / "d.engine")
    assert code == 1 and ".onnx" in messages and not any(tmp_path.iterdir())


def test_a_packed_detector_needs_no_other_copy_of_its_backbone(nads, toy_backbone, tmp_path):
    backbone, photos = shutil.copytree(toy_backbone, tmp_path / "model"), noise(2, 64, 64, 1)
    detector = Detector(features=str(backbone), members=1, size=112).fit(photos)
    detector.save(tmp_path / "plain")
    assert nads("pack", tmp_path / "plain", "--out", tmp_path / "packed")[0] == 0
    assert "Backbone: model" in (tmp_path / "packed/backbone/BACKBONE_NOTICE.txt").read_text()
    shutil.rmtree(backbone)
    Detector.load(tmp_path / "packed").save(tmp_path / "again")
    shutil.rmtree(tmp_path / "packed")
    moved = Detector.load((tmp_path / "again").rename(tmp_path / "moved"))
    np.testing.assert_array_equal(moved.score_samples(photos), detector.score_samples(photos))
