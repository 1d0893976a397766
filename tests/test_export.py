"""Exports, served with nothing of this package, and detectors that carry their backbone."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.onnx._internal.exporter._registration import ONNXRegistry

from nni_nads import Detector, NadsError, densities, extractors, scores
from nni_nads.common import hardware
from nni_nads.common.progress import unwatched
from nni_nads.common.signatures import check_replaceable
from nni_nads.data.masks import packed_region
from nni_nads.data.reader import open_data
from nni_nads.data.reading import Levels
from nni_nads.inspection.member import Member, stitched_maps
from nni_nads.inspection.pooling import moments_of
from nni_nads.inspection.tiling import resized
from nni_nads.serving import onnx_model
from nni_nads.serving.resizing import pillow_lengths
from nni_nads.updating.correct import corrected
from nni_nads.updating.marks import Marks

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


@pytest.fixture(autouse=True, scope="module")
def one_registry():
    """The exporter would list its operators anew for each trace, in a sixth of its time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))
        )
        yield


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
def serve(bare_python, tmp_path):
    """Export to d.onnx, and give its outputs for each batch."""

    def run(detector, batches, score="default"):
        detector.export(model := tmp_path / "d.onnx", score)
        for private in ("secret", tmp_path, Path(__file__).parents[1], sys.prefix):
            assert str(private).encode() not in model.read_bytes()
        onnx.checker.check_model(model, full_check=True)
        assert [(opset.domain, opset.version) for opset in onnx.load(model).opset_import] == [
            ("", 20)
        ]
        check_replaceable(model)
        paths = [tmp_path / f"{k}.npz" for k in range(len(batches))]
        for path, batch in zip(paths, batches, strict=True):
            raw = batch.astype(np.float32) if batch.dtype == np.uint16 else batch
            np.savez(path, **{"rows" if batch.ndim == 2 else "images": raw})
        command = [bare_python, "-I", "-c", SERVER, model, *paths]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return [dict(np.load(path)) for path in paths]

    return run


def assert_alike(detector, batches, outputs, score="default"):
    thresholds = detector.ensemble_.thresholds
    normal, step = thresholds.reference(score), 1.01 / sum(thresholds.groups)
    for batch, served in zip(batches, outputs, strict=True):
        batch = batch[..., :3] if batch.ndim == 4 else batch
        found = detector.inspect(batch)
        values, p_values = found.score, found.p_value
        if score != "default":
            values = -detector.score_samples(batch, score)
            p_values = detector.p_values(batch, score)
        np.testing.assert_allclose(served["score"], values, 1e-4, 0.01 * normal.std())
        np.testing.assert_allclose(served["p_value"], p_values, 0, step)
        assert np.median(np.abs(served["p_value"] - p_values)) == 0
        rate = detector.ensemble_.spec.false_alarm_rate
        np.testing.assert_array_equal(served["outlier"], served["p_value"] <= rate + 1e-9)
        assert ("heat" in served) == (found.heat is not None)
        if found.heat is not None:
            np.testing.assert_allclose(served["heat"], found.heat, 1e-3, 0.05)


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def pinned(name, **reading):
    """A stored detector, as if it had learned this of reading its data; and some items."""
    expected = json.loads((STORED / name / "expected.json").read_text())
    detector = Detector.load(STORED / name)
    spec = detector.ensemble_.spec.input
    spec.reading = spec.reading.model_copy(update=reading)
    return detector, np.array(expected["items"], expected["dtype"])


class Gradients(extractors.Extractor):
    def extract(self, items):
        x = items.float().mean(1, keepdim=True) / 255
        return torch.cat([x, x - x.roll(1, 2), x - x.roll(1, 3)], dim=1)


class Laplace(densities.Density):
    def nll(self, grid):
        return (grid.abs() / self.spread[:, None, None]).sum(1)


class TwoSided(scores.Score):
    def fit(self, normal):
        return {"median": normal.log_likelihoods.mean(1).median()}

    def forward(self, evidence, state):
        return (evidence.log_likelihoods.mean(1) - state["median"]).abs()


def test_rows_that_lie_far_from_zero_or_are_skewed(serve):
    offsets = (1e9, 48.8584, 0.0, -1e12)
    detector, _ = pinned("format-3-rows", offsets=offsets, knees=(0, 0, 0.25, 0))
    rows = np.random.default_rng(0).normal(size=(600, 4))
    rows[3] *= 300  # far enough for a sigmoid to round to zero
    rows[5, 1], rows[6, 2] = np.nan, 1e300
    batches = [rows[:1] + offsets, rows + offsets]
    assert_alike(detector, batches, outputs := serve(detector, batches))
    assert outputs[1]["p_value"][5:7].tolist() == [0, 0]


def test_small_images_of_16_bits_with_corrections(serve, tmp_path):
    Image.fromarray(noise(24, 32) > 10).save(region := tmp_path / "secret.png")
    levels = Levels(low=29_000, high=29_510, full=65535)
    detector, items = pinned("format-2-whole-updated", levels=levels, region=packed_region(region))
    scorer = detector.ensemble_.scorer
    assert {"edges-8", "shades-8"} == {member.spec.extractor for member in scorer.members}
    assert set(scorer.flows) == {"pixels"}

    other_sizes = [noise(2, 500, 40, 1), noise(2, 5, 7, 3), noise(2, 30, 21, 4)]
    many = [np.resize(items[..., None], (n, 8, 8, 1)) for n in (1, 300)]
    batches = [29_000 + 2 * batch.astype(np.uint16) for batch in (*many, *other_sizes)]
    before = detector.score_samples(batches[2])
    scorer.accepted.embeddings = detector.ensemble_.score(
        open_data(batches[2][:1]), embeddings=True
    ).embeddings.to(hardware.device())
    assert detector.score_samples(batches[2])[0] > before[0]
    assert_alike(detector, batches, serve(detector, batches))


def test_a_backbone_and_pixels_in_bfloat16(serve, toy_backbone, monkeypatch, tmp_path):
    """Fitted on grey photos in three channels, and with a score of the user's."""
    photos = noise(100, 28, 56, 1).repeat(3, 3)
    small = {"members": 1, "member_steps": 5, "levels": 1, "depth": 1, "width": 8}
    settings = {"features": f"{toy_backbone}+pixels", "strategy": "uniform", "size": "28x56"}
    monkeypatch.setitem(scores._OURS, "two-sided", TwoSided)
    batches = [photos[:3], noise(2, 40, 90, 3), noise(1, 28, 56, 1)]
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "has_bfloat16", lambda: True)  # emulated, where it is not native
        rounded = Detector(out=tmp_path / "secret", precision="bfloat16", **small, **settings)
        spec = rounded.fit(photos).ensemble_.spec
        outputs = serve(rounded, batches, "two-sided")
    assert spec.input.reading.grey and set(spec.ensembles) == {"vector", "map", "pixels"}
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: False)
    exact = Detector.load(tmp_path / "secret")
    assert_alike(exact, batches, outputs, "two-sided")


def add_a_member_of_plug_ins(fitted, source):
    """With the context that depends on a tile's place."""
    (ensemble,), inputs = fitted.scorer.ensembles.values(), fitted.spec.input
    changes = {"extractor": "gradients", "context": "position", "density": "laplace"}
    spec = ensemble.members[0].spec.model_copy(update=changes)
    member = Member(spec, Laplace(spread=torch.ones(3)), trend=0.1 * torch.randn(36, 3))
    inputs.extractors["gradients"] = Gradients(shape=inputs.shape)
    ensemble.members.append(member.to(hardware.device()))
    ensemble.spec.members.append(spec)
    ensemble.weights = ensemble.weights.new_full((count := len(ensemble.members),), 1 / count)
    (output,) = stitched_maps([member], next(fitted.batches(source)).features)
    member.moments = moments_of([output.nll], spec.pooling)


def test_tiled_photos_with_a_region_and_corrections(serve, toy_backbone, tmp_path):
    (home := tmp_path / "secret-home").mkdir()
    for k, photo in enumerate(photos := noise(3, 200, 260, 1)):
        Image.fromarray(photo[..., 0]).save(home / f"secret-{k}.png")
    Image.fromarray(noise(9, 11) > 30).save(region := tmp_path / "secret.png")
    backbone = shutil.copytree(toy_backbone, tmp_path / "secret-models/model")
    settings = {"members": 3, "smallest_defect": 2, "region": str(region)}
    detector = Detector(features=str(backbone), **settings).fit(home)
    fitted = detector.ensemble_
    tiling = fitted.spec.tiling
    assert len(fitted.spec.wanted) == 2 and len(tiling.tiles((200, 260), tiling.finest)) > 4
    add_a_member_of_plug_ins(fitted, open_data(photos[:1]))

    marked = photos[:2].copy()
    marked[:, 80:120, 100:160] = 255
    first = fitted.scorer.members[0]
    first.rejected = first.density.centres[:6].unflatten(0, (3, 2)) + 0.3
    before = detector.score_samples(marked)
    marks = Marks.of(fitted.spec.input, open_data(marked[:1]), trust=["*"])
    detector.ensemble_, _ = corrected(fitted, marks, marks.where(np.array([False])), unwatched)
    assert detector.score_samples(marked)[0] > before[0]

    batches = [marked, noise(1, 2000, 1700, 3), noise(1, 5, 90, 4)]
    assert_alike(detector, batches, serve(detector.set_params(false_alarm_rate=0.1), batches))
    facts = {entry.key: entry.value for entry in onnx.load(tmp_path / "d.onnx").metadata_props}
    assert "threshold is an estimate" in facts["estimate"] and facts["false_alarm_rate"] == "0.1"
    assert facts["backbone"].startswith("Backbone: model\nLicence: ")


def test_an_aligned_part_and_its_template(serve, toy_backbone, nails):
    settings = {"members": 2, "size": 224, "strategy": "fixed", "extractors": ["block3", "colour"]}
    detector = Detector(features=toy_backbone, **settings).fit(nails(20, 0)[0])
    assert detector.ensemble_.spec.tiling.alignment
    assert detector.ensemble_.scorer.members[1].template is not None
    batches = [np.concatenate([nails(4, 1)[0], nails(3, 2, nicked=True)[0]])[..., None]]
    assert_alike(detector, batches, serve(detector, batches))


def test_a_part_on_a_plain_background(serve, toy_backbone, biscuits):
    settings = {"members": 1, "size": 336, "strategy": "fixed"}
    detector = Detector(features=toy_backbone, **settings).fit(biscuits(20, 0))
    assert detector.ensemble_.spec.ensembles["photo"].heat.background
    photos = biscuits(4, 1)
    photos[:2, :9, :9] = 255
    batches = [photos, photos[:, 8:]]
    assert_alike(detector, batches, serve(detector, batches))


def test_a_detector_too_large_for_onnx_is_refused_before_it_is_traced(monkeypatch, tmp_path):
    detector = Detector.load(STORED / "format-3-rows")
    monkeypatch.setattr("nni_nads.serving.export._MAX_BYTES", 100)
    monkeypatch.setattr(onnx_model, "model_of", None)
    with pytest.raises(NadsError, match="An ONNX file holds"):
        detector.export(tmp_path / "d.onnx")


def test_two_products_and_a_black_frame_in_int8(serve, toy_backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("nni_nads.densities.centred._GLANCE", 50)
    monkeypatch.setattr("nni_nads.densities.centred._MIN_SHARD", 25)

    def products(count, seed):
        colours = np.repeat([(110, 70, 50), (120, 170, 200)], count, 0)[:, None, None]
        return np.random.default_rng(seed).normal(colours, 8, (2 * count, 64, 64, 3)).astype("u1")

    settings = {"members": 2, "size": 112, "strategy": "fixed", "false_alarm_rate": 0.1}
    settings |= {"extractors": ["block3", "colour"]}  # the first block is never rounded
    detector = Detector(features=toy_backbone, precision="int8", **settings).fit(products(12, 0))
    assert detector.ensemble_.thresholds.groups == [12, 12]
    batches = [products(4, 1), products(1, 2) // 40]
    assert_alike(detector, batches, outputs := serve(detector, batches))
    assert not outputs[0]["outlier"].all() and outputs[1]["outlier"].all()
    assert b"MatMulInteger" in (tmp_path / "d.onnx").read_bytes()


def test_openvino_gives_the_same_in_float32(toy_backbone, nails, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)  # importing it calls its makers
    monkeypatch.setattr("nni_nads.backbones.windows.SIDE", 2)
    import openvino

    def unresized(*arguments, **options):
        """OpenVINO has no float64, so its resizing is a grey level off here and there."""
        return nails(*arguments, turn=0, **options)[0][:, :112, :140, None].copy()

    settings = {"members": 2, "size": 125, "strategy": "fixed", "extractors": ["block3", "colour"]}
    detector = Detector(features=toy_backbone, precision="float32", **settings)
    detector.fit(unresized(20, 0)).export(model := tmp_path / "d.onnx")
    served = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    photos = np.concatenate([unresized(2, 1), unresized(2, 2, nicked=True)])
    outputs, found = served(photos), detector.inspect(photos)
    spread = detector.ensemble_.thresholds.reference("default").std()
    np.testing.assert_allclose(outputs["score"], found.score, 1e-4, 0.01 * spread)
    np.testing.assert_allclose(outputs["p_value"], found.p_value, 0, 1.1e-3)  # one step of 1,000
    np.testing.assert_allclose(outputs["heat"], found.heat, 1e-3, 0.05)
    assert outputs["outlier"].tolist() == [False, False, True, True]
    assert "openvino_telemetry" not in sys.modules


@pytest.mark.parametrize("as_pillow", [False, True])
def test_resizing_in_the_file_is_exact(as_pillow):
    graph = onnx_model._resizing(as_pillow)  # traced already, if an earlier test needed it
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [value.name for value in graph.input]
    for old, new in np.random.default_rng(0).geometric(0.01, (40, 2, 2)):
        pixels = noise(*old, 3)
        actual = batch = pixels.transpose(2, 0, 1)[None]
        lengths = pillow_lengths(torch.tensor(old), torch.tensor(new)) if as_pillow else new[::-1]
        for length in lengths:
            (actual,) = session.run(
                None, dict(zip(names, [actual, np.asarray(length)], strict=True))
            )
        if as_pillow:
            expected = Image.fromarray(pixels).resize(new[::-1].tolist(), Image.Resampling.BICUBIC)
            np.testing.assert_array_equal(actual[0].T, expected)
        else:
            np.testing.assert_array_equal(actual, resized(torch.from_numpy(batch), new.tolist()))


def test_code_that_cannot_be_traced_is_refused_in_one_line(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(extractors.Rows, "extract", lambda self, x: x if x.sum() > 0 else -x)
    with pytest.raises(NadsError, match=r"^This detector cannot be written as ONNX: .*\Z"):
        pinned("format-1-rows")[0].export(tmp_path / "d.onnx")
    assert not capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(("package", "version"), [("torch", "2.9.1"), ("onnxscript", "0.7.0")])
def test_a_version_that_exports_wrongly_is_refused(package, version, monkeypatch, tmp_path):
    detector = Detector.load(STORED / "format-3-rows")
    monkeypatch.setattr(f"{package}.__version__", version)
    with pytest.raises(NadsError, match=f"needs {package} .* or later"):
        detector.export(tmp_path / "d.onnx")


@pytest.mark.parametrize("name", ["d.pt2", "d.engine", "d"])
def test_any_other_extension_is_refused(name, nads, tmp_path):
    code, _, messages = nads("export", STORED / "format-1-rows", "--out", tmp_path / name)
    assert code == 1 and "Write FILE.onnx" in messages and not any(tmp_path.iterdir())


def test_the_docs_snippet_switches_telemetry_off_before_the_import():
    page = (Path(__file__).parents[1] / "docs/serving.md").read_text()
    snippet = page.split("```python")[1]
    assert snippet.index('["ORT_DISABLE_TELEMETRY"] = "1"') < snippet.index("import onnxruntime")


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
