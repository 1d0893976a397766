import numpy as np
import pytest
import torch
from PIL import Image

from nni_nads import NadsError
from nni_nads.common.signatures import check_replaceable
from nni_nads.comparison.figures import growing_waic
from nni_nads.detection.fitted import FittedDetector
from nni_nads.figures.depth import shares_by_depth
from nni_nads.figures.ensemble_size import auroc_by_size

OF_A_DETECTOR = {"pixels-operations-by-depth", "pixels-likeliest-cells", "samples"}
OF_A_RUN = OF_A_DETECTOR | {
    "samples-without-retraining", "roc-and-pr-waic", "roc-and-pr-default",
    "pixels-waic-by-size", "pixels-auroc-by-size",
}  # fmt: skip


@pytest.mark.parametrize(("part", "names"), [(".", OF_A_RUN), ("detector", OF_A_DETECTOR)])
def test_the_command_draws_what_the_folder_allows(digits_run, nads, tmp_path, part, names):
    code, printed, _ = nads("figures", digits_run / part, "--out", tmp_path)
    pictures = {tmp_path / f"{name}.png" for name in names}
    plots = {tmp_path / f"{name}.pdf" for name in names if not name.startswith("samples")}
    assert code == 0 and set(printed.splitlines()) == set(map(str, pictures | plots))
    assert all(np.asarray(Image.open(path)).std() > 10 for path in pictures)
    for plot in plots:
        assert plot.read_bytes().startswith(b"%PDF-") and b"/Type3" not in plot.read_bytes()
        check_replaceable(plot)
        plot.write_bytes(plot.read_bytes().replace(b"/Pages", b"/Pagez"))
        with pytest.raises(NadsError, match="not as nads wrote it"):
            check_replaceable(plot)


def test_outliers_need_inliers(digits_run, nads):
    code, _, error = nads("figures", digits_run / "detector", "--outliers", "digits")
    assert code == 1 and "both inliers and outliers" in error


def test_waic_as_the_ensemble_grows(digits_run):
    ensemble = FittedDetector.load(digits_run).scorer.ensembles["pixels"]
    grown = growing_waic(torch.tensor([[1.0], [5.0]]).double(), ensemble)
    assert grown[..., 0].tolist() == [[1, 3 - 4], [5, 3 - 4]]


def test_a_low_waic_counts_as_an_outlier():
    inliers = np.ones((1, 2, 4))
    outliers = np.array([[[0, 0, 2, 2], [0, 0, 0, 0]]])
    (line,) = auroc_by_size(inliers, {"$name": outliers}).axes[0].lines
    assert line.get_ydata().tolist() == [0.5, 1]


def test_shares_are_means_over_a_cells_edges():
    probabilities = {
        "level0_step0_edge02": {"a": 1.0, "b": 0.0},
        "level0_step0_edge12": {"a": 0.5, "b": 0.5},
        "own": {"b": 1.0},
    }
    assert shares_by_depth(probabilities) == {
        "level0_step0": {"a": 0.75, "b": 0.25},
        "own": {"a": 0.0, "b": 1.0},
    }
