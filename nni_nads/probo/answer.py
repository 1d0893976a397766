"""Which evaluated point is the answer: the model's choice, where the observations allow it."""

import numpy as np

_LUCK = 4  # times the gap from the lower quartile to the median: 2.7 deviations of normal noise


def best_row(
    y: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    eligible: np.ndarray,
    expects_no_garbage: bool,
) -> int:
    """The least posterior mean among the best quarter of the sound values.

    The bar comes from the observations alone, since a wrong model calls its own errors noise.
    """
    sound = eligible
    if not expects_no_garbage:
        miss = np.abs(y - mean)
        explained = eligible & ~(miss > 5 * np.sqrt(variance) + 10 * np.nanmedian(miss))
        sound = explained if explained.any() else eligible
    bar, median = np.quantile(y[sound], [0.25, 0.5], method="lower")
    if expects_no_garbage:  # then a value far ahead of the rest is real
        bar = min(bar, y[sound].min() + _LUCK * (median - bar))
    return int(np.lexsort((y, mean, ~(sound & (y <= bar))))[0])
