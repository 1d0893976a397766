"""What the members of an ensemble say together. Everything is in nats, for each example."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..waic import moments, waic


class ClassPrediction(NamedTuple):
    probabilities: Tensor  # the members' mean, of shape (examples, classes)
    uncertainty: Tensor  # the entropy of that mean
    disagreement: Tensor  # the part of it that is not within the members: mutual information

    @classmethod
    def of(cls, logits: Tensor) -> "ClassPrediction":
        """From a (members, examples, classes) tensor."""
        each = logits.softmax(2)
        probabilities = each.mean(0)
        uncertainty = torch.special.entr(probabilities).sum(1)
        within = torch.special.entr(each).sum(2).mean(0)
        return cls(probabilities, uncertainty, (uncertainty - within).clamp_min(0))


class DensityPrediction(NamedTuple):
    log_likelihood: Tensor  # the members' mean
    waic: Tensor  # that mean less the variance; low for an outlier
    uncertainty: Tensor  # the variance

    @classmethod
    def of(cls, log_likelihoods: Tensor) -> "DensityPrediction":
        """From a (members, examples) tensor."""
        log_likelihoods = log_likelihoods.flatten(1)
        mean, variance = moments(log_likelihoods)
        return cls(mean, waic(log_likelihoods), variance)
