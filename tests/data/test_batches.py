import os

import numpy as np
import pytest
import torch
from PIL import Image

from nni_nads import NadsError
from nni_nads.data import folder
from nni_nads.data.batches import read_batches
from nni_nads.data.reader import open_data


@pytest.fixture
def files(tmp_path):
    for i in range(40):
        Image.new("L", (3, 2), i).save(tmp_path / f"{i:02}.png")
    (tmp_path / "17.png").write_bytes(b"")
    return open_data(tmp_path)


@pytest.mark.parametrize("threads", [1, 2])
def test_batches_keep_order_and_name_unreadable_items(threads, files, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    state = torch.get_rng_state()
    indices, values, errors = zip(*read_batches(files, (1, 2, 3), 16), strict=True)
    assert indices == (range(16), range(16, 32), range(32, 40))
    assert torch.cat(values)[:, 0, 0, 0].tolist() == [i * (i != 17) for i in range(40)]
    assert errors == ({}, {17: "The file is empty."}, {})
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(NadsError, match=r"^Expected rows of 5 numbers"):
        next(read_batches(files, (5,), 16))


def test_files_are_decoded_in_other_processes(files, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    parent = os.getpid()
    monkeypatch.setattr(
        folder, "decode_file", lambda _: np.full((1, 1, 1), os.getpid() != parent, np.uint8)
    )
    assert all(batch.values.all() for batch in read_batches(files, (1, 1, 1), 16))
