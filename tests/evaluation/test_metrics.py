import numpy as np
import pytest

from nni_nads.evaluation.metrics import separation


def test_metrics_by_counting():
    inliers, outliers = np.arange(100.0), np.array([50.5, 93.5, 94.5, 200])
    precisions = [1 / 1, 2 / 7, 3 / 9, 4 / 53]
    assert separation(inliers, outliers) == pytest.approx(
        {"auroc": (outliers[:, None] > inliers).mean(), "aupr": np.mean(precisions), "fpr95": 0.5}
    )
