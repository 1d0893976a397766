import hashlib
import pickle
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
from sklearn.datasets import load_digits
from torchvision import datasets

from nni_nads.data.names import SPLITS
from nni_nads.data.reader import open_data
from nni_nads.errors import NadsError

from . import formats

LABELS = [0, 0, 1, 1, 2, 2]
SPLIT_NUMBER = {"train": 0, "test": 1, "val": 2, "extra": 2}
WRITERS = {
    **{name: partial(formats.write_mnist, name=name) for name in formats.MNIST_FOLDERS},
    "svhn": formats.write_svhn,
    "celeba": formats.write_celeba,
    "dtd": formats.write_dtd,
    "places365": formats.write_places365,
    "lsun": formats.write_lsun,
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NADS_DATA", str(tmp_path / "sets"))
    return tmp_path / "sets"


def everything(source):
    values, errors = source.read(range(len(source)), source.shape)
    assert not errors
    return values.permute(0, 2, 3, 1).squeeze(3).numpy()


def ramps(split):
    """Six different 32x32 images for each split, smooth enough to survive JPEG."""
    y, x = np.mgrid[:32, :32]
    base = np.stack([2 * y, x, x + y], axis=2) + 70 * SPLIT_NUMBER[split]
    return np.stack([base + 9 * i for i in range(6)]).astype(np.uint8)


def test_digits_are_scikit_learns():
    source, digits = open_data("digits"), load_digits()
    assert np.abs(everything(source) - digits.images * 255 / 16).max() <= 0.5
    assert np.array_equal(source.labels, digits.target)
    kept = [label for label in digits.target if label in (0, 1, 2, 9)]
    assert open_data("digits@0-2,9").labels.tolist() == kept


def test_the_digits_split_is_a_stratified_partition():
    whole, train, test = (open_data(f"digits{split}") for split in ("", ":train", ":test"))
    parts = np.concatenate([everything(train), everything(test)])
    assert sorted(map(bytes, parts)) == sorted(map(bytes, everything(whole)))
    assert np.abs(np.bincount(test.labels) - 0.2 * np.bincount(whole.labels)).max() < 1


@pytest.mark.parametrize("name", WRITERS)
def test_each_split_of_a_set_on_disk(name, root):
    if name == "lsun":
        pytest.importorskip("lmdb")
    written = {split: ramps(split) for split in SPLITS[name]}
    if "mnist" in name:
        written = {split: images[..., 0] for split, images in written.items()}
    for split, images in written.items():
        WRITERS[name](root, split, images, LABELS)
    sources = {split: open_data(f"{name}:{split}") for split in written}
    for split, source in sources.items():
        error = np.abs(everything(source) - written[split].astype(int))
        assert error.mean() <= (2 if name in ("celeba", "dtd", "places365", "lsun") else 0)
        if name == "celeba" or (name, split) in [("lsun", "test"), ("places365", "test")]:
            assert source.labels is None
        else:
            assert source.labels.tolist() == LABELS
    assert len({source.fingerprint() for source in sources.values()}) == len(sources)


def test_torchvision_reads_the_same_files_alike(root, monkeypatch):
    for split in "train", "test":
        formats.write_mnist(root, split, ramps(split)[..., 0], LABELS)
    for write in formats.write_svhn, formats.write_dtd, formats.write_places365:
        write(root, "train", ramps("train"), LABELS)
    (root / "categories_places365.txt").write_text("/p/place0 0\n")
    for kind in datasets.SVHN, datasets.Places365:
        monkeypatch.setattr(kind, "_check_integrity", lambda *_: True)
    for name, theirs in {
        "mnist": datasets.MNIST(root),
        "svhn": datasets.SVHN(root),
        "dtd": datasets.DTD(root),
        "places365": datasets.Places365(root, small=True),
    }.items():
        pictures, labels = zip(*(theirs[i] for i in range(6)), strict=True)
        source = open_data(f"{name}:train")
        assert np.array_equal(everything(source), np.stack(pictures)), name
        assert source.labels.tolist() == list(labels), name


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_unpickled_only_with_the_right_checksum(name, root, monkeypatch):
    formats.write_cifar(root, (ramps("train"), LABELS), (ramps("test"), LABELS), monkeypatch, name)
    for split in "train", "test":
        assert np.array_equal(everything(open_data(f"{name}:{split}@1-2")), ramps(split)[2:])

    next(root.glob("*/test*")).write_bytes(pickle.dumps({"data": []}))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(NadsError, match="incomplete or damaged"):
        open_data(f"{name}:test")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that MNIST is downloaded from, over loopback."""
    folder = tmp_path / "mirror" / "MNIST" / "raw"
    for split in "train", "test":
        formats.write_mnist(tmp_path / "mirror", split, ramps(split)[..., 0], LABELS, suffix=".gz")
    files = [(p.name, hashlib.md5(p.read_bytes()).hexdigest()) for p in sorted(folder.iterdir())]
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(datasets.MNIST, "resources", files)
        yield folder
        server.shutdown()


def test_a_missing_set_is_downloaded_once(root, mirror, capsys):
    assert np.array_equal(everything(open_data("mnist:test")), ramps("test")[..., 0])
    for file in mirror.iterdir():
        file.unlink()
    assert np.array_equal(everything(open_data("mnist:train")), ramps("train")[..., 0])
    assert capsys.readouterr().out == ""


def test_a_failed_download_leaves_nothing(root, mirror):
    (mirror / "train-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(NadsError, match=r"cannot be downloaded: .*404.*\n.*NADS_DATA"):
        open_data("mnist:test")
    assert not list(root.iterdir())


def test_lsun_says_where_to_put_it(root):
    with pytest.raises(NadsError, match="bedroom_val_lmdb"):
        open_data("lsun:val")
