"""A plain background counts for less than the part, and is still watched."""

import numpy as np
import pytest
import torch
from PIL import Image

from nni_nads import Detector
from nni_nads.data.reader import open_data
from nni_nads.detection.foreground import find_foreground
from nni_nads.detection.words import in_words

ROWS, COLUMNS = np.mgrid[:32, :32]
RADIUS = np.hypot(ROWS - 15.5, COLUMNS - 15.5)


def maps_of(*parts):
    """Good photos' squared distances: four times as large on the part as around it."""
    rng = np.random.default_rng(0)
    noisy = (np.where(own, 4, 1) * rng.gamma(20, size=own.shape) for own in parts for _ in range(9))
    return [torch.tensor(own[None]).float() for own in noisy]


@pytest.mark.parametrize("part", [RADIUS < 9, abs(RADIUS - 8) < 2], ids=["disc", "plain face"])
def test_all_within_a_parts_outline_counts_in_full(part):
    weights = np.array(find_foreground([maps_of(part)]))
    assert (weights[RADIUS < 9] == 1).all() and (weights[RADIUS > 14] == 0.5).all()


def test_the_places_of_a_rare_kind_count_in_full_too():
    common, rare = RADIUS < 8, (ROWS > 24) & (COLUMNS < 24)
    weights = np.array(find_foreground([maps_of(*[common] * 10), maps_of(rare)]))
    assert (weights[common | rare] == 1).all() and weights[0, 0] == 0.5


@pytest.mark.parametrize(
    "kinds",
    [
        [maps_of(RADIUS >= 0)],
        [maps_of(RADIUS < 3)],
        [
            maps_of(
                *(
                    np.roll(RADIUS < 9, (y, x), (0, 1))
                    for y in range(0, 32, 4)
                    for x in (0, 8, 16, 24)
                )
            )
        ],
        [maps_of(RADIUS < 9), maps_of(RADIUS >= 0)],
        [[torch.zeros(1, 3, 50)]],
    ],
    ids=["texture", "small mark", "anywhere", "part and texture", "copies"],
)
def test_the_whole_frame_counts_alike(kinds):
    assert find_foreground(kinds) is None


@pytest.fixture(scope="module")
def fit(toy_backbone, biscuits):
    settings = {"features": toy_backbone, "size": 336, "members": 1, "strategy": "fixed"}
    return lambda **own: Detector(**settings | own).fit(biscuits(20, 0))


def test_a_spot_beside_the_part_counts_half_and_is_still_flagged(fit, biscuits, tmp_path):
    fit().save(tmp_path)
    detector, photos = Detector.load(tmp_path), biscuits(2, 1)
    photos[0, :16, :16] = photos[1, 40:56, 40:56] = (0, 0, 255)  # more patches than a peak has
    assert detector.inspect(photos).outlier.all()
    assert "plain background" in in_words(detector.ensemble_.spec)[0]

    def peaks_and_hottest():
        scored = detector.ensemble_.score(open_data(photos))
        return np.array([scored.raw["peak"], scored.figures["hottest"]])

    weighted = peaks_and_hottest()
    detector.ensemble_.scorer.ensembles["photo"].foreground = None
    np.testing.assert_allclose(weighted / peaks_and_hottest(), [[0.5, 1]] * 2, atol=0.02)


def test_all_of_a_region_counts_alike(fit, tmp_path):
    Image.new("L", (96, 96), 255).save(everywhere := tmp_path / "region.png")
    assert fit(region=str(everywhere)).ensemble_.spec.ensembles["photo"].foreground is None
