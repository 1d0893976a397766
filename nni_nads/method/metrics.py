"""How well an ensemble of flows models held-out items, for metrics.json."""

from torch import Tensor

from ..flow.quantisation import bits_per_dimension
from ..waic import nats_per, waic
from .ensemble import FlowEnsemble


def flow_metrics(
    ensemble: FlowEnsemble, validation: Tensor, inliers: Tensor | None
) -> dict[str, float]:
    """Return bits per dimension and WAIC, from log-likelihoods of shape (members, items)."""
    names = ("bits_per_dim", "held_out_waic")
    metrics = dict(zip(names, _density_figures(ensemble, validation), strict=True))
    metrics["effective_size"] = 1 / ensemble.weights.square().sum().item()
    metrics["parameters"] = sum(parameter.numel() for parameter in ensemble.parameters())
    if inliers is not None:  # the validation items also pick each checkpoint, and these do not
        names = ("test_bits_per_dim", "test_waic")
        metrics |= zip(names, _density_figures(ensemble, inliers), strict=True)
    return metrics


def _density_figures(ensemble: FlowEnsemble, nats: Tensor) -> tuple[float, float]:
    """Return the members' mean bits per dimension, and their WAIC, which has the other sign."""
    weights, unit = ensemble.weights.cpu(), nats_per("bits_per_dim", ensemble.dimensions)

    def bits_per_dim(log_density: Tensor) -> float:
        return bits_per_dimension(log_density.mean().item(), ensemble.dimensions, ensemble.bits)

    return bits_per_dim(nats), -bits_per_dim(waic(nats / unit, 1.0, weights) * unit)
