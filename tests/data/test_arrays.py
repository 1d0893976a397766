import gzip
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from nni_nads.data import array_files, arrays
from nni_nads.data.reader import open_data
from nni_nads.errors import NadsError

from .formats import write_idx, write_mnist

ROWS = [[1.5, -2.0, 300.0], [0.0, 4.0, 5.0]]


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        [tuple(row) for row in ROWS],
        list(np.array(ROWS)),
        np.array(ROWS, ">f8"),
        np.array(ROWS, object),
        torch.tensor(ROWS, dtype=torch.bfloat16),
        TensorDataset(torch.tensor(ROWS), torch.arange(2)),
    ],
)
def test_rows_arrive_unscaled(data):
    source = open_data(data)
    values = source.read([1, 0], (3,)).values
    assert values.tolist() == ROWS[::-1] and values.dtype == torch.float32
    assert (source.shape, list(source.names), list(source.groups)) == ((3,), ["0", "1"], ["0", "1"])


def test_data_frames():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1.5, 2], "b": pandas.array([3, None]), "c": [True, False]})
    values, errors = open_data(frame).read([0, 1], (3,))
    assert values[0].tolist() == [1.5, 3, 1] and list(errors) == [1]
    with pytest.raises(NadsError, match="'red'"):
        open_data(frame.assign(colour="red"))


def test_rows_that_are_not_finite_are_errors_and_the_data_is_untouched():
    rows = np.array([[1, 2], [np.nan, 3], [4, -np.inf], [1e300, 5]])
    values, errors = open_data(rows).read([1, 0, 2, 3], (2,))
    assert list(errors) == [0, 2, 3] and values.tolist() == [[0, 0], [1, 2], [0, 0], [0, 0]]
    assert rows[1, 1] == 3


def test_an_image_with_nan_is_an_error_in_any_chunk(images, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 6000)
    floats = images / 255
    floats[3, 2, 2, 0] = np.nan
    values, errors = open_data(floats).read(range(6), (3, 10, 12))
    images[3] = 0
    assert list(errors) == [3] and np.array_equal(values.permute(0, 2, 3, 1), images)


@pytest.mark.parametrize("form", [np.array, list])
def test_the_range_is_decided_over_all_of_the_data(form, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1)
    nearly_black, bright = np.ones((5, 5)), np.full((5, 5), 200.0)
    for other, expected in (bright, 1), (bright / 255, 255):
        assert open_data(form([nearly_black, other])).read([0], (1, 5, 5)).values.max() == expected


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.full((2, 5, 5), -0.5), "range .* is ambiguous"),
        (np.full((2, 5, 5), 2.5), "range .* is ambiguous"),
        (np.full((2, 5, 5), 4095), "range .* is ambiguous"),
        (np.zeros((2, 3, 8, 3)), "channel order .* is ambiguous"),
        (np.zeros((8, 8, 3)), r"array\[None\]"),
        (np.zeros((2, 7, 8, 9)), "1, 3 or 4 channels"),
        (np.zeros(5), r"shape \(5,\)"),
        (np.zeros((0, 5)), "empty"),
        (np.zeros((2, 2), complex), "real numbers"),
        ([[1, 2], [3]], "as numbers"),
        (np.broadcast_to(np.uint8(0), (1, 20_000, 20_000)), "150,000,000 pixels"),
    ],
)
def test_unclear_arrays_are_refused(array, message):
    with pytest.raises(NadsError, match=message):
        open_data(array).whole(0)


@pytest.mark.parametrize(
    ("data", "shape", "message"),
    [
        (ROWS, (4,), "Expected rows of 4 numbers, but the data holds rows of 3"),
        (ROWS, (1, 8, 8), "Expected images of shape 1x8x8"),
        (np.zeros((2, 5, 5)), (25,), "holds images"),
        ([np.zeros((5, 5))], (25,), "holds images"),
    ],
)
def test_a_mismatch_is_refused(data, shape, message):
    with pytest.raises(NadsError, match=message):
        open_data(data).read([0], shape)


def test_a_large_npy_file_stays_on_disk(tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.uint8, (2_000_000, 8, 8))[-1] = 7
    tracemalloc.start()
    source = open_data(tmp_path / "big.npy")
    values = source.read([1_999_999], (1, 8, 8)).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (values == 7).all() and source.names[-1] == "1999999" and peak < 2**20


@pytest.mark.parametrize("labels", [{"y": [0, 1, 2] * 2}, {"labels": list("abcabc")}])
def test_npz_labels_filter(labels, images, tmp_path):
    np.savez(tmp_path / "set.npz", X=images, notes=[1], **labels)
    assert list(open_data(f"{tmp_path}/set.npz@0,2").names) == ["0", "2", "3", "5"]
    with pytest.raises(NadsError, match="no item of class 3-9; its classes run from 0 to 2"):
        open_data(f"{tmp_path}/set.npz@0,3-9")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_with_labels_beside_it(suffix, images, tmp_path):
    source = open_data(write_mnist(tmp_path, "test", images[..., 0], range(6), suffix=suffix))
    assert np.array_equal(source.read(range(6), source.shape).values[:, 0], images[..., 0])
    assert source.labels.tolist() == list(range(6))


def test_idx_is_big_endian(tmp_path):
    (tmp_path / "rows").write_bytes(bytes.fromhex("00000d02 00000001 00000002 3fc00000 c0000000"))
    assert open_data(tmp_path / "rows").read([0], (2,)).values.tolist() == [[1.5, -2]]
    with pytest.raises(NadsError, match="no class labels"):
        open_data(f"{tmp_path}/rows@1")


@pytest.mark.parametrize("name", ["a.idx", "a.idx.gz", "a.npy", "a.npz"])
def test_a_file_cut_anywhere_is_refused_by_name(name, images, tmp_path):
    path = tmp_path / name
    {".npy": np.save, ".npz": np.savez}.get(path.suffix, write_idx)(path, images)
    content = path.read_bytes()
    for length in [*range(24), *range(24, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(NadsError, match=f"Cannot read .*{name}"):
            open_data(path)


def test_unfit_files_are_refused(images, tmp_path, monkeypatch):
    objects = np.array([{"a": 1}])
    np.save(tmp_path / "objects.npy", objects)
    np.savez(tmp_path / "objects.npz", objects)
    np.savez(tmp_path / "two.npz", x_train=images, x_test=images)
    np.savez(tmp_path / "short.npz", x=images, y=[1, 2])
    monkeypatch.setattr(array_files, "MAX_UNPACKED_BYTES", 5000)
    write_idx(tmp_path / "huge.gz", images.repeat(3, 0))
    (tmp_path / "table.xlsx").write_text("1,2\n")
    for name, message in {
        "objects.npy": "pickled",
        "objects.npz": "pickled",
        "two.npz": "x_train",
        "short.npz": "6 items, but labels",
        "huge.gz": "over the limit",
        "table.xlsx": "not an image, a .npy",
    }.items():
        with pytest.raises(NadsError, match=message):
            open_data(tmp_path / name)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("shape", [(60_000, 300, 300), (2**31, 2**15, 2**15), (2**31,) * 3])
def test_a_header_that_claims_too_much_takes_no_memory(shape, tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "x.npy")
    (tmp_path / "a.gz").write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, *shape) + b"cut"))
    tracemalloc.start()
    try:
        for name in "a.npy", "a.npz", "a.gz":
            with pytest.raises(NadsError, match="truncated"):
                open_data(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1 << 26
    finally:
        tracemalloc.stop()
