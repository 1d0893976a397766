"""Which evaluated point to recommend: the model's choice, where the observations allow it."""

import numpy as np

# In gaps from the lower quartile to the median: 2.7 deviations of normal noise.
_NOISE_RANGE = 4


def best_row(
    y: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    eligible: np.ndarray,
    has_normal_noise: bool,
) -> int:
    """The least posterior mean among the best quarter of the inliers.

    The threshold comes from the observations alone, since a wrong model calls its own errors noise.
    """
    inlier = eligible
    if not has_normal_noise:
        error = np.abs(y - mean)
        explained = eligible & ~(error > 5 * np.sqrt(variance) + 10 * np.nanmedian(error))
        inlier = explained if explained.any() else eligible
    threshold, median = np.quantile(y[inlier], [0.25, 0.5], method="lower")
    if has_normal_noise:  # then a value far ahead of the rest is real
        threshold = min(threshold, y[inlier].min() + _NOISE_RANGE * (median - threshold))
    return int(np.lexsort((y, mean, ~(inlier & (y <= threshold))))[0])
