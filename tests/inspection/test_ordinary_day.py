"""A fixture that slips, a shadow, and telling those from a run of defects."""

import json

import numpy as np
import pytest
import torch
from scipy import ndimage

from nni_nads import Detector
from nni_nads.inspection.registration import registered, solver_of
from nni_nads.inspection.template import Template

SIDE = 112


def plates(count, seed, slip=0, pins=4):
    """A plate with a pin in each corner, which a fixture holds to about a pixel."""
    rng, plate = np.random.default_rng(seed), np.full((SIDE, SIDE), 70.0)
    plate[24:88, 24:88] = 170
    for top, left in [(30, 30), (30, 70), (70, 30), (70, 70)][:pins]:
        plate[top : top + 12, left : left + 12] = 100
    plate = ndimage.gaussian_filter(plate, 1)
    shifts = rng.normal(size=(count, 2)) + np.array([0, slip * SIDE])
    photos = np.stack([ndimage.shift(plate, shift, mode="nearest") for shift in shifts])
    return rng.normal(photos * rng.normal(1, 0.02, (count, 1, 1)), 2.5).astype(np.uint8)


def shaded(photos, depth):
    return (photos * (1 - depth / (1 + np.exp(np.linspace(8, -4, SIDE))))).astype(np.uint8)


def grids(photos):
    smooth = ndimage.gaussian_filter(photos / 100, (0, 3, 3))
    return torch.tensor(smooth[:, None, 2::4, 2::4]).float()


@pytest.fixture(scope="module")
def run(quick, tmp_path_factory):
    out = tmp_path_factory.mktemp("plates") / "run"
    Detector(**quick | {"members": 2, "size": 840, "out": out}).fit(plates(24, 0))
    return out


def test_registration_finds_the_shift_turn_and_zoom_that_scipy_made():
    image = ndimage.gaussian_filter(plates(1, 0)[0].astype(np.float32) / 100, 3)
    linear = 1.03 * np.array([[np.cos(0.05), -np.sin(0.05)], [np.sin(0.05), np.cos(0.05)]])
    centre, shift = np.full(2, (SIDE - 1) / 2), np.array([3.0, -4.0])
    back = np.linalg.inv(linear)  # scipy maps each new place to its old one, rows first
    slipped = ndimage.affine_transform(
        image, back, centre - back @ (centre + shift), mode="nearest"
    )
    reference, grids = torch.tensor(image)[None], torch.tensor(slipped)[None, None]
    solver = solver_of(reference, torch.zeros(0, SIDE**2), torch.tensor(1e-3))
    excess, slip = registered(grids, reference, solver, torch.full((8,), 0.04))
    expected = np.c_[linear[::-1, ::-1] - np.eye(2), 2 * shift[::-1] / SIDE]
    np.testing.assert_allclose(slip[0], expected, atol=0.003)
    assert excess.abs().max() < 0.05 * (grids - reference).abs().max()


def test_a_template_leaves_a_fault_where_it_lies_and_explains_a_slip_and_a_shadow():
    template = Template.fit([grids(plates(24, 0))])
    good, bad = (grids(shaded(plates(4, 1, 0.05, pins), 0.15)) for pins in (4, 3))
    of_good, of_bad = ((x - template(x))[:, 0].abs() for x in (good, bad))
    assert of_good.max() < 0.2 * of_bad.max()
    row, column = np.unravel_index(of_bad.mean(0).argmax(), (28, 28))
    assert (4 * row + 2, 4 * column + 2) == pytest.approx((76, 76 + 0.05 * SIDE), abs=3)


@pytest.mark.parametrize("zoom", [0.96, 1.04])
def test_a_template_allows_for_the_sharpness_that_a_zoom_changes(zoom):
    template, photos = Template.fit([grids(plates(24, 0))]), plates(8, 1)
    offset = np.array([0, 1, 1]) * (SIDE - 1) / 2 * (1 - 1 / zoom)
    zoomed = ndimage.affine_transform(photos, [1, 1 / zoom, 1 / zoom], offset, mode="nearest")
    usual, left = ((x - template(x)).square().mean() for x in map(grids, (photos, zoomed)))
    assert left < 4 * usual  # registration alone leaves five to six times as much


def test_slipped_parts_pass_and_faulty_or_misplaced_ones_do_not(run):
    detector = Detector.load(run)
    assert detector.inspect(plates(16, 1, slip=0.04)).outlier.mean() <= 0.15
    assert detector.inspect(plates(4, 2, slip=0.04, pins=3)).outlier.all()
    assert detector.inspect(plates(4, 3, slip=0.15)).outlier.all()


def test_a_shadow_is_drift_and_a_run_of_large_defects_is_not(run, nads, tmp_path):
    shadowed, crushed = plates(8, 1), plates(8, 2)
    shadowed[:, :, 80:] = 0.8 * shadowed[:, :, 80:]
    crushed[:, 30:56, 30:82] -= 60
    crushed[:, 56:82, 30:82] += 40
    for photos, is_drift in ((shadowed, True), (crushed, False)):
        np.save(tmp_path / "new.npy", photos)
        found = json.loads(nads("score", run, tmp_path / "new.npy", "--json")[1])
        assert (found["flagged"], found["drift"]["detected"]) == (8, is_drift)
