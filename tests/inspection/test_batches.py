"""Photos that are scored together, as on a GPU, get the verdicts that they get alone."""

import numpy as np
from PIL import Image

from nni_nads import Detector
from nni_nads.data.reader import open_data
from nni_nads.detection.fitted import FittedDetector
from nni_nads.inspection.reading import PhotoInput


def test_a_folder_of_several_sizes_and_a_damaged_file(run, photos, spotted, tmp_path, monkeypatch):
    usual, large = spotted(photos(7, 1)), photos(2, 2, (120, 200))
    for k, pixels in enumerate([*usual[:5], *large, *usual[5:]]):
        Image.fromarray(pixels).convert("RGB" if k == 8 else "L").save(tmp_path / f"{k}.png")
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:200])

    batches = FittedDetector.load(run).batches(open_data(tmp_path), 4)
    found = [(list(batch.indices), list(batch.errors)) for batch in batches]
    assert found == [
        ([0, 1], []),
        ([2], [2]),
        ([3], []),
        ([4], []),
        ([5, 6], []),
        ([7], []),
        ([8], []),
    ]
    results = []
    for size in (4, 1):
        monkeypatch.setattr(PhotoInput, "batch_size", size)
        results.append(Detector.load(run).inspect(tmp_path))
    together, alone = results
    assert together.score[2] == np.inf
    np.testing.assert_allclose(together.score, alone.score, rtol=1e-3, atol=1e-3)
    for first, second in zip(together.heat, alone.heat, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-2)
