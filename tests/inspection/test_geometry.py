"""Scales, tiles and near duplicates."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from nni_nads.data.duplicates import SIDE, near_duplicates
from nni_nads.inspection.plan import photo_members, tiling_of
from nni_nads.inspection.synthetic_defects import DEFECTS, with_defect
from nni_nads.inspection.tiling import Tiling, kept_positions, stitched
from nni_nads.settings import Settings

TILING = Tiling(typical=(300, 300), sides=(200, 400), finest=420, stride=14)


def grid(size, scale):
    return tuple(TILING.grid(size, scale).tolist())


def test_photos_keep_their_proportions_and_share_one_zoom():
    assert grid((300, 300), 420) == (30, 30)  # 10 pixels a position
    assert grid((120, 400), 420) == (12, 40)
    assert grid((300, 500), 210) == (15, 25)


@pytest.mark.parametrize(
    ("size", "across"), [((256, 4096), 16), ((3000, 112), 8), ((800, 320), 19), ((900, 900), 30)]
)
def test_a_long_strip_keeps_224_pixels_across_or_all_that_it_has(size, across):
    tiling, scales = tiling_of(settings := Settings(data="unused"), 14, [size] * 5)
    first, *_, coarse = photo_members(settings, ["block7", "block9"], tiling, scales, True)
    assert tiling.grid(size, first.scale).min() == across
    assert tiling.grid(size, coarse.scale).min() == pytest.approx(across * 224 / 420, abs=0.6)


def test_a_photo_of_an_unseen_size_is_brought_to_the_nearest_seen():
    assert grid((1000, 4000), 420) == grid((200, 800), 420) == (20, 80)
    assert grid((1, 10**8), 420) == (2, 320)


@pytest.mark.parametrize("size", [(49, 49), (20, 200), (71, 33), (97, 131)])
def test_tiles_stitch_to_the_whole_and_keep_away_from_their_cut_edges(size):
    side = (size[0] * size[1]) ** 0.5
    tiling = Tiling(typical=size, sides=(side, side), finest=round(side), stride=1)
    image = torch.randint(256, (1, 1, *tiling.grid(size, tiling.finest)), dtype=torch.uint8)
    tiles, pixels = zip(*tiling.cut(image, size, tiling.finest), strict=True)
    assert torch.equal(stitched(tiles, [tile[0] for tile in pixels]), image[0])
    for axis in (1, 2):
        spans = sorted({tile[axis] for tile in tiles})
        _, length, whole = spans[0]
        within = (
            kept_positions(torch.tensor([span.start for span in spans]), length, whole) % length
        )
        assert length <= 32 and within[2:-2].min() >= 2 and within[2:-2].max() < length - 2


def thumbnails(images):
    return torch.from_numpy(np.clip(images, 0, 255).astype(np.uint8))[:, None]


def test_exposures_of_one_part_are_a_group_though_all_parts_share_a_fixture():
    rng = np.random.default_rng(0)
    fixture = 40 * (rng.random((SIDE, SIDE)) > 0.5)
    parts = ndimage.gaussian_filter(rng.normal(0, 40, (30, SIDE, SIDE)), (0, 0.7, 0.7))
    shots = [
        gain * (100 + fixture + part) + rng.normal(0, 1, part.shape)
        for part in parts
        for gain in (0.5, 1, 1.4)
    ]
    groups = np.reshape(near_duplicates(thumbnails(shots)), (30, 3))
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == 30


def test_one_product_among_several_is_no_group():
    rng = np.random.default_rng(0)
    products = rng.normal(128, 30, (3, 1, SIDE, SIDE)) + rng.normal(0, 3, (3, 60, SIDE, SIDE))
    assert np.bincount(near_duplicates(thumbnails(np.concatenate(products)))).max() <= 9


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.__name__)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_synthetic_defect_is_plain_and_stays_within_twice_its_size(defect, channels):
    rng = np.random.default_rng(0)
    image = rng.integers(60, 200, (80, 120, channels), dtype=np.uint8)
    other = rng.integers(60, 200, (30, 30, 4 - channels), dtype=np.uint8)
    for size in (3, 20, 100):
        change = np.abs(with_defect(image, other, defect, size, rng).astype(int) - image).max(2)
        assert change.max() >= (10 if defect.__name__ == "haze" else 20)
        assert np.ptp(np.argwhere(change), axis=0).max() < 2 * size
