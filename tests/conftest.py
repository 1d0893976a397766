import gc
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # scripts/test fetches the backbones beforehand
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


SLOW = ("tests/experiment/", "tests/test_export", "tests/test_week", "tests/inspection/")


def pytest_collection_modifyitems(items):
    """Slow files go first, so that neither worker waits for the other at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW))


def pytest_collection_finish():
    """Collections would scan all that the imports made, for a tenth of the tests' time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def one_drawing_of_each_size():
    """Drawing TensorBoard's pictures takes longer than these runs."""
    from nni_nads.figures import board

    draw, drawn = board.png, {}

    def png(figure):
        if (size := tuple(figure.get_size_inches())) not in drawn:
            drawn[size] = draw(figure)
        return drawn[size]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(board, "png", png)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """A fit on toy photos would spend a fifth of its time on files that need survive no crash."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def perturb():
    """Move a new model off its start, where every coupling is the identity and hides its cell."""

    def apply(model, scale=0.05):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(scale * torch.randn_like(parameter))
        return model

    return apply


@pytest.fixture
def at_random():
    """A `choose` that picks any operation."""

    def choose(label, candidates):
        return list(candidates.values())[int(torch.randint(len(candidates), ()))]()

    return choose


@pytest.fixture
def needs_backbone_of():
    """Skip unless the backbone that a detector.json or plan.json names is on this machine."""
    from nni_nads import NadsError
    from nni_nads.backbones.hub import model_folder

    def check(path):
        if backbone := json.loads(path.read_text())["input"]["backbone"]:
            try:
                model_folder(backbone["name"], backbone.get("revision"))
            except NadsError:
                pytest.skip(f"{backbone['name']} has not been downloaded")

    return check


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("cpu") and torch.cuda.is_available():
        pytest.skip("it expects a CPU")


TINY = {"levels": 1, "depth": 2, "width": 16, "members": 2, "search_steps": 10, "member_steps": 30}


@pytest.fixture(scope="session")
def tiny():
    """Settings for a run of a second or two."""
    return dict(TINY)


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A finished run on the digits 0 and 1. Tests that change it work on a copy."""
    from nni_nads import Detector

    out = tmp_path_factory.mktemp("digits") / "run"
    sets = {"inliers": "digits:test@0-1", "outliers": "digits:test@2-9"}
    Detector(out=out, **TINY | {"member_steps": 100, "bits": 4}, **sets).fit("digits:train@0-1")
    return out


@pytest.fixture(scope="session")
def toy_backbone(tmp_path_factory):
    """A vision transformer with random weights. Its patches are large, so that grids are small.

    They are stored, since one seed draws others in other versions of the libraries.
    """
    toy = Path(__file__).with_name("backbones") / "toys/patch-28"
    return str(shutil.copytree(toy, tmp_path_factory.mktemp("toy"), dirs_exist_ok=True))


@pytest.fixture(scope="session")
def biscuits():
    """Photos of a rough square in the middle of a plain tray."""

    def make(count, seed):
        rng = np.random.default_rng(seed)
        photos = rng.normal(50, 1, (count, 96, 96, 3))
        photos[:, 24:72, 24:72] = rng.normal((200, 150, 90), 12, (count, 48, 48, 3))
        return photos.clip(0, 255).astype(np.uint8)

    return make


@pytest.fixture(scope="session")
def nails():
    """Photos of a dark nail on a light belt, and each one's angle, x and y."""

    def make(count, seed, turn=np.pi, nicked=False):
        rng = np.random.default_rng(seed)
        poses = rng.uniform(-turn, turn, (count, 3)) * (1, 3, 3) + (0, 80, 64)
        angle, x, y = poses.T[..., None, None]
        rows, columns = np.mgrid[:128, :160]
        places = (columns - x + 1j * (rows - y)) / np.exp(1j * angle)
        inside = np.minimum(40 - abs(places.real), 9 - places.real / 10 - abs(places.imag))
        shade = 200 - 140 * inside.clip(0, 1) + 70 * nicked * (abs(places - 15) < 4)
        return rng.normal(shade, 2).astype(np.uint8), poses

    return make


@pytest.fixture
def nads(capsys):
    """Run the command line in this process. Gives its exit code, output and messages."""
    from nni_nads.cli import main

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(word) for word in words])
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def logged():
    """The command line takes the messages for itself, and `caplog` would miss them ever after."""
    logger = logging.getLogger("nni_nads")
    logger.handlers, logger.propagate = [], True
