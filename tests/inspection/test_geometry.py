"""Scales, tiles and near duplicates."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from nni_nads.data.duplicates import SIDE, near_duplicates
from nni_nads.detection.inspector import stitched
from nni_nads.evaluation.made_defects import FLAWS, with_flaw
from nni_nads.views.optics import Optics

OPTICS = Optics(typical=(300, 300), sides=(200, 400), finest=420, cell=14)


def test_photos_keep_their_proportions_and_share_one_zoom():
    assert OPTICS.grid((300, 300), 420) == (30, 30)  # 10 pixels a position
    assert OPTICS.grid((120, 400), 420) == (12, 40)
    assert OPTICS.grid((300, 500), 210) == (15, 25)


def test_a_photo_of_an_unseen_size_is_brought_to_the_nearest_seen():
    assert OPTICS.grid((1000, 4000), 420) == OPTICS.grid((200, 800), 420) == (20, 80)
    assert OPTICS.grid((1, 10**8), 420) == (2, 320)


@pytest.mark.parametrize("size", [(49, 49), (20, 200), (61, 33), (97, 131)])
def test_tiles_stitch_to_the_whole_and_keep_away_from_their_cut_edges(size):
    side = (size[0] * size[1]) ** 0.5
    optics = Optics(typical=size, sides=(side, side), finest=round(side), cell=1)
    image = torch.randint(256, (1, 1, *optics.grid(size, optics.finest)), dtype=torch.uint8)
    tiles = [(tile, pixels[0].float()) for tile, pixels in optics.cut(image, size, optics.finest)]
    assert torch.equal(stitched(tiles), image[0].float())
    for span in (span for tile, _ in tiles if len(tiles) > 1 for span in tile[1:]):
        assert len(span.seen) <= 32
        assert span.seen.start == 0 or span.kept.start - span.seen.start >= 2
        assert span.seen.stop == span.whole or span.seen.stop - span.kept.stop >= 2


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


@pytest.mark.parametrize("flaw", FLAWS, ids=lambda flaw: flaw.__name__)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_made_flaw_is_plain_and_stays_within_twice_its_size(flaw, channels):
    rng = np.random.default_rng(0)
    image = rng.integers(60, 200, (80, 120, channels), dtype=np.uint8)
    other = rng.integers(60, 200, (30, 30, 4 - channels), dtype=np.uint8)
    for size in (3, 20, 100):
        change = np.abs(with_flaw(image, other, flaw, size, rng).astype(int) - image).max(2)
        assert change.max() >= 20
        assert np.ptp(np.argwhere(change), axis=0).max() < 2 * size
