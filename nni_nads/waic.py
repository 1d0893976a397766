"""The widely applicable information criterion, as the search and the detector both use it."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from .settings import Unit


def nats_per(unit: "Unit", dimensions: int) -> float:
    """The mean grows with the dimensions and the variance with their square: units matter."""
    return 1.0 if unit == "nats" else dimensions * math.log(2)


def moments(log_likelihoods: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the variance over the draws of a (draws, batch) tensor: equations 5 and 6."""
    if weights is None:
        weights = log_likelihoods.new_full((len(log_likelihoods),), 1 / len(log_likelihoods))
    mean = (weights[:, None] * log_likelihoods).sum(0)
    return mean, (weights[:, None] * (log_likelihoods - mean).square()).sum(0)


def waic(log_likelihoods: Tensor, penalty: float = 1.0, weights: Tensor | None = None) -> Tensor:
    """E[log p(x|a)] - penalty * Var[log p(x|a)] for each example: equations 1 and 4."""
    mean, variance = moments(log_likelihoods, weights)
    return mean - penalty * variance
