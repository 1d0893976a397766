import numpy as np
import pytest

from nni_nads import Detector


def make_photos(count, seed, size=(96, 128)):
    """Grey noise, each photo with a grain of its own."""
    return np.random.default_rng(seed).normal(70, 8, (count, *size)).astype(np.uint8)


@pytest.fixture(scope="session")
def photos():
    return make_photos


@pytest.fixture(scope="session")
def spotted():
    def spot(images, top=24, left=80, side=12):
        images = images.copy()
        images[..., top : top + side, left : left + side] = 255
        return images

    return spot


@pytest.fixture(scope="session")
def quick(toy_backbone):
    sizes = {"members": 3, "search_steps": 20}
    return sizes | {"features": toy_backbone}


@pytest.fixture(scope="session")
def run(quick, tmp_path_factory):
    out = tmp_path_factory.mktemp("inspection") / "run"
    Detector(out=out, **quick).fit(make_photos(60, 0))
    return out
