"""Every way of handing over the same data gives the same tensor."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

from nni_nads.data.reader import open_data
from nni_nads.errors import NadsError

from .formats import write_image


class Pairs(Dataset):
    def __init__(self, items):
        self.items, self.targets = items, list(range(len(items)))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        if isinstance(self.items[index], Exception):
            raise self.items[index]
        return self.items[index], self.targets[index]


def forms(pixels, folder):
    """`pixels` is `(n, H, W)` or `(n, H, W, C)`."""
    paths = [write_image(folder / f"{i}.png", image) for i, image in enumerate(pixels)]
    first = np.moveaxis(pixels, 3, 1) if pixels.ndim == 4 else pixels[:, None]
    np.save(folder / "a.npy", np.asfortranarray(first))
    np.savez_compressed(folder / "a.npz", pixels)
    pictures = [Image.fromarray(image) for image in pixels]
    return {
        "folder": folder,
        "paths": paths,
        "array of paths": np.array([str(path) for path in paths]),
        "paths among images": paths[:2] + pictures[2:],
        "array": pixels,
        "channels first": first,
        "unit floats": pixels / 255,
        "half floats": (pixels / 255).astype(np.float16),
        "whole floats": pixels.astype(np.float32),
        "int64": pixels.astype(np.int64),
        "uint16": pixels.astype(np.uint16) * 257,
        "tensor": (torch.tensor(first) / 255).requires_grad_(),
        "nested lists": pixels.tolist(),
        "arrays": list(pixels),
        "PIL images": pictures,
        "Dataset of PIL images": Pairs(pictures),
        "Dataset of dicts": [{"image": picture} for picture in pictures],
        "TensorDataset": TensorDataset(torch.tensor(first) / 255, torch.arange(len(first))),
        "npy": str(folder / "a.npy"),
        "npz": folder / "a.npz",
    }


@pytest.mark.parametrize("channels", [(), (3,), (4,)], ids=["grey", "colour", "alpha"])
def test_the_same_pixels_give_the_same_tensor(channels, tmp_path):
    pixels = np.random.default_rng(1).integers(0, 256, (5, 10, 12, *channels), np.uint8)
    sources = {kind: open_data(data) for kind, data in forms(pixels, tmp_path).items()}
    for shape in [(3, 10, 12), (1, 10, 12), (3, 7, 20), (1, 16, 5)]:
        expected = sources["folder"].read(range(5), shape).values
        for kind, source in sources.items():
            values, errors = source.read([4, 0, 4, 2], shape)
            assert torch.equal(values, expected[[4, 0, 4, 2]]), kind
            assert values.dtype == torch.uint8 and values.is_contiguous() and not errors, kind
            assert torch.equal(source.read([3], shape).values[0], expected[3]), kind
            assert source.read([], shape).values.shape == (0, *shape), kind
            assert source.shape == (3 if channels else 1, 10, 12), kind


def test_native_pixels_arrive_unchanged(images):
    values = open_data(images).read(range(6), (3, 10, 12)).values
    assert np.array_equal(values.permute(0, 2, 3, 1), images)


def test_grey_is_luma(images):
    grey = open_data(images).read(range(6), (1, 10, 12)).values[:, 0].numpy()
    assert np.abs(grey - images @ [0.299, 0.587, 0.114]).max() < 0.51


@pytest.mark.parametrize("size", [(5, 7), (25, 16)])
def test_resizing_is_antialiased_bicubic_over_the_whole_image(size, images):
    muted = torch.tensor(images // 2 + 64).permute(0, 3, 1, 2)  # so that no overshoot is clipped
    expected = torch.nn.functional.interpolate(muted.float(), size, mode="bicubic", antialias=True)
    assert (open_data(muted).read(range(6), (3, *size)).values - expected).abs().max() < 1.2


def test_one_image(images, tmp_path):
    path = write_image(tmp_path / "one.PNG", images[0])
    assert list(open_data(path).names) == ["one.PNG"]
    for source in open_data(path), open_data(Image.fromarray(images[0])):
        assert len(source) == 1
        assert np.array_equal(source.read([0], source.shape).values[0].permute(1, 2, 0), images[0])


def test_a_dataset_item_that_fails_is_an_error_of_that_item(images):
    source = open_data(Pairs([images[0], OSError("disk gone"), np.full((4, 5), np.nan), images[1]]))
    values, errors = source.read(range(4), (3, 10, 12))
    assert "disk gone" in errors[1] and "NaN" in errors[2] and len(errors) == 2
    assert values.flatten(1).any(1).tolist() == [True, False, False, True]
    assert source.labels.tolist() == [0, 1, 2, 3]


def test_a_subset_keeps_names_groups_and_labels(images, tmp_path):
    for i, image in enumerate(images):
        write_image(tmp_path / "ab"[i // 3] / f"{i}.png", image[:, : 12 - 6 * (i // 3)])
    whole = open_data(tmp_path)
    part = whole.subset([5, 1, 3]).subset([2, 0])
    assert (list(part.names), list(part.groups)) == (["b/3.png", "b/5.png"], ["b", "b"])
    assert part.labels.tolist() == [1, 1] and part.shape == (3, 10, 6)
    assert np.array_equal(part.read([1], (3, 10, 6)).values[0].permute(1, 2, 0), images[5, :, :6])
    assert part.fingerprint() != whole.subset([5, 3]).fingerprint()
    assert open_data(part) is part
    for indices in [2], [-1], [True, False]:
        with pytest.raises(IndexError):
            part.read(indices, (3, 4, 4))


@pytest.mark.parametrize("form", [np.array, list, lambda x: [Image.fromarray(i) for i in x]])
def test_the_fingerprint_sees_one_changed_pixel(form, images):
    before = open_data(form(images)).fingerprint()
    assert open_data(form(images.copy())).fingerprint() == before
    images[5, 9, 11, 2] ^= 1
    assert open_data(form(images)).fingerprint() != before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "type NoneType"),
        ({"x": 1}, "type dict"),
        ([], "empty"),
        (["nowhere.png"], "nowhere.png is not a file"),
        ([{"picture": 1}], "needs the key 'image'"),
        (DataLoader([1]), "loader.dataset"),
        (Dataset(), "needs a length"),
        ([np.zeros((7, 8, 9))], "1, 3 or 4 channels"),
    ],
)
def test_what_cannot_be_data_is_refused(data, message):
    with pytest.raises(NadsError, match=message):
        open_data(data).shape  # noqa: B018
