"""The records that `Ensemble.predict` returns, for classifiers, regressors and densities."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..waic import moments, waic


class ClassPrediction(NamedTuple):
    """What an ensemble of classifiers predicts for each example. Entropies are in nats.

    Attributes:
        probabilities: The members' mean class probabilities, of shape (examples, classes).
        uncertainty: The entropy of that mean, of shape (examples,).
        disagreement: That entropy minus the members' mean entropy (the mutual information), of
            shape (examples,). With a label for each pixel or step, all three have those axes too.

    Example:
        Two members are each sure of a different class:

        >>> import torch
        >>> logits = torch.tensor([[[20.0, 0.0]], [[0.0, 20.0]]])  # (members, examples, classes)
        >>> ClassPrediction.of(logits).disagreement
        tensor([0.6931])
    """

    probabilities: Tensor
    uncertainty: Tensor
    disagreement: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "ClassPrediction":
        """Combine the members' logits, of shape (members, examples, classes)."""
        each = logits.softmax(2)
        probabilities = each.mean(0)
        uncertainty = torch.special.entr(probabilities).sum(1)
        within = torch.special.entr(each).sum(2).mean(0)
        return cls(probabilities, uncertainty, (uncertainty - within).clamp_min(0))


class RegressionPrediction(NamedTuple):
    """What an ensemble of regressors predicts for each example.

    Attributes:
        mean: The mean of the members' outputs, in the shape of one output: (examples, ...).
        uncertainty: Their variance, in the same shape. It leaves out the noise in the targets.

    Example:
        >>> import torch
        >>> RegressionPrediction.of(torch.tensor([[1.0], [5.0]]))  # from (members, examples)
        RegressionPrediction(mean=tensor([3.]), uncertainty=tensor([4.]))
    """

    mean: Tensor
    uncertainty: Tensor

    @classmethod
    def of(cls, outputs: Tensor) -> "RegressionPrediction":
        """Combine the members' outputs, of shape (members, examples, ...)."""
        return cls(outputs.mean(0), outputs.var(0, correction=0))


class DensityPrediction(NamedTuple):
    """What an ensemble of densities predicts for each example, in nats.

    Attributes:
        log_likelihood: The mean of the members' log-likelihoods, of shape (examples,).
        waic: That mean minus the variance, of shape (examples,). It is low for an outlier.
        uncertainty: The variance of the members' log-likelihoods, of shape (examples,).

    Example:
        >>> import torch
        >>> DensityPrediction.of(torch.tensor([[-1.0], [-5.0]])).waic  # from (members, examples)
        tensor([-7.])
    """

    log_likelihood: Tensor
    waic: Tensor
    uncertainty: Tensor

    @classmethod
    def of(cls, log_likelihoods: Tensor) -> "DensityPrediction":
        """Combine the members' log-likelihoods, of shape (members, examples)."""
        log_likelihoods = log_likelihoods.reshape(*log_likelihoods.shape[:2], -1).sum(2)
        mean, variance = moments(log_likelihoods)
        return cls(mean, waic(log_likelihoods), variance)


Prediction = ClassPrediction | RegressionPrediction | DensityPrediction
PREDICTIONS: dict[str, type[Prediction]] = {
    "classifier": ClassPrediction,
    "regressor": RegressionPrediction,
    "density": DensityPrediction,
}
