"""A long part that lies anywhere is turned to one pose."""

import json

import numpy as np
import pytest
import torch

from nni_nads import Detector
from nni_nads.inspection.alignment import Alignment, in_window, on_photo
from nni_nads.inspection.reading import PhotoInput


def batches(photos):
    return [torch.from_numpy(photo)[None, None] for photo in photos]


def test_the_pose_is_that_in_which_the_part_was_drawn(nails):
    photos, poses = nails(12, 0)
    alignment = Alignment.fit(batches(photos))
    for photo, (angle, _, _) in zip(batches(photos), poses, strict=True):
        x, y = alignment.pose(photo)[:, 0] * torch.tensor([160, 128])
        assert abs(np.angle(complex(x, y) / np.exp(1j * angle))) < 0.03


def test_heat_goes_back_to_where_the_window_took_it_from(nails):
    photos = batches(nails(12, 0)[0])
    pose = Alignment.fit(photos).pose(photo := photos[0])
    back = on_photo(255 - in_window(photo, pose, (128, 160))[0].float(), pose.float())
    is_nail = photo[0] < 130
    assert ((back > 125) != is_nail).sum() < 0.03 * is_nail.sum()


def test_parts_in_a_fixture_and_textures_stay_as_they_lie(nails, photos):
    assert Alignment.fit(batches(nails(12, 0, turn=0.02)[0])) is None
    assert Alignment.fit(batches(photos(12, 0))) is None


def test_the_backbones_work_is_that_of_the_window(nails, quick, tmp_path):
    settings = quick | {"members": 1, "size": 560, "extractors": "block3", "out": tmp_path}
    spec = Detector(strategy="fixed", **settings).fit(nails(12, 0)[0]).ensemble_.spec
    passes = spec.input.tiling.patches((128, 160), 560) / (224 / 28) ** 2
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    depth = spec.input.extractors["block3"].layer.depth
    assert metrics["views"]["photo"]["backbone_work"] == pytest.approx(depth * passes, rel=0.15)


def test_a_nick_is_found_at_any_angle_and_shown_where_it_lies(nails, quick, caplog, monkeypatch):
    caplog.set_level("INFO", "nni_nads")
    detector = Detector(strategy="fixed", **quick).fit(nails(30, 0)[0])
    assert "at any angle" in caplog.text
    monkeypatch.setattr(PhotoInput, "batch_size", 5)  # as on a GPU, each with its own pose
    bad, poses = nails(8, 1, nicked=True)
    found = detector.inspect(bad)
    assert found.outlier.all() and detector.inspect(nails(20, 2)[0]).outlier.mean() <= 0.15
    patch = 28 * (128 * 160) ** 0.5 / 224
    for heat, (angle, x, y) in zip(found.heat, poses, strict=True):
        row, column = np.unravel_index(heat.argmax(), heat.shape)
        place = (column / heat.shape[1] * 160, row / heat.shape[0] * 128)
        assert place == pytest.approx((x + 15 * np.cos(angle), y + 15 * np.sin(angle)), abs=patch)
    assert detector.inspect(np.full((1, 128, 160), 200, np.uint8)).outlier.all()  # with no part
