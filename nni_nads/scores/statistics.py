"""The statistics of a flow's pass over an item that the score `typicality` compares.

A stored detector names them, so one that is computed in another way needs another name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.box_mean import box_mean
from ..flow import Latent
from ..waic import moments
from .base import Evidence

_MAX_CORRELATED, _MAX_TEXTURED = 12, 24  # channels
_MAX_MEMBERS = 8  # that are each read by themselves
_TEXTURED_LEVELS = 2
_FLAT = 1e-3  # a contrast below which all are alike
_IDLE = 0.01  # the same for a feature's response


def latent_statistics(latents: Sequence[Latent]) -> Tensor:
    """Return what should be zero if a flow's latents were white noise, of shape (batch, k).

    That is the log of each channel's mean square, and at the first level the correlations between
    the channels, and between each position and its neighbours below and to the right.
    """
    z = _grids(latents)[0].z[:, :_MAX_CORRELATED]
    z = z / (z.square().sum((2, 3), keepdim=True) + 1e-12).sqrt()
    rows, columns = torch.triu_indices(z.shape[1], z.shape[1], 1)
    parts = [
        *((latent.z.square().mean((2, 3)) + 1e-12).log() for latent in latents),
        (z.flatten(2) @ z.flatten(2).mT)[:, rows, columns],
        (z[:, :, 1:] * z[:, :, :-1]).sum((2, 3)),
        (z[..., 1:] * z[..., :-1]).sum((2, 3)),
    ]
    return torch.cat(parts, dim=1)


def textures(latents: Sequence[Latent]) -> list[Tensor]:
    """Return the texture of what each of the first levels takes in, of shape (batch, k).

    That is the log of each channel's mean absolute difference from its own mean, from the position
    below and from the one to the right. A flow's couplings scale just this out of its latents.
    """

    def texture(x: Tensor) -> Tensor:
        steps = (x[:, :, 1:] - x[:, :, :-1], x[..., 1:] - x[..., :-1])
        roughness = [step.abs().mean((2, 3)) for step in steps if min(step.shape[2:])]
        return (torch.cat([_contrast(x), *roughness], dim=1) + _FLAT).log()

    return [texture(_inputs(each)) for each in _grids(latents)[:_TEXTURED_LEVELS]]


def structure(latents: Sequence[Latent]) -> Tensor:
    """Return how far what the first level takes in is from an even texture, of shape (batch, k).

    That is the log of the first channels' contrast on coarse grids, of how much the roughness
    differs over a 4x4 grid, and of its mean.
    """
    x = _inputs(_grids(latents)[0])
    roughness = (x - box_mean(x)).abs().mean(1, keepdim=True)
    parts = [
        *(_contrast(F.adaptive_avg_pool2d(x[:, :3], side)) for side in (2, 4, 8)),
        _contrast((F.adaptive_avg_pool2d(roughness, 4) + _FLAT).log()),
        roughness.mean((2, 3)),
    ]
    return (torch.cat(parts, dim=1) + _FLAT).log()


def activity(latents: Sequence[Latent]) -> Tensor:
    """Return the log mean response of each feature of the first levels, of shape (batch, k)."""
    maps = [
        latent.z[:, :0] if latent.features is None else latent.features.float()
        for latent in _grids(latents)[:_TEXTURED_LEVELS]
    ]
    return (torch.cat([x.relu().mean((2, 3)) for x in maps], dim=1) + _IDLE).log()


def _contrast(x: Tensor) -> Tensor:
    return (x - x.mean((2, 3), keepdim=True)).abs().mean((2, 3))


def _inputs(latent: Latent) -> Tensor:
    return (latent.z if latent.inputs is None else latent.inputs)[:, :_MAX_TEXTURED].float()


def _grids(latents: Sequence[Latent]) -> Sequence[Latent]:
    return [latent for latent in latents if latent.covers_image] or latents


def _densities(evidence: Evidence) -> Tensor:
    log_dets, log_norms = evidence.statistics.unbind(2)
    return (log_dets - 0.5 * log_norms.clamp_max(100).exp()).mean(1)


def _of_each_member(evidence: Evidence) -> Tensor:
    assert evidence.latents is not None, "only flows on pixels are read so"
    return torch.cat([evidence.statistics.flatten(2), evidence.latents], dim=2)


Statistic = Literal[
    "volumes",
    "levels",
    "disagreement",
    "densities",
    "members",
    "latents",
    "texture",
    "textures",
    "structure",
    "activity",
]
# Each has shape (batch, k). They are means over the members, but for `disagreement`, `members`
# and `activity`.
STATISTICS: Mapping[Statistic, Callable[[Evidence], Tensor]] = {
    "volumes": lambda e: e.statistics.mean(1)[:, 0],
    "levels": lambda e: e.statistics.mean(1).flatten(1),
    "disagreement": lambda e: moments(e.log_likelihoods.T)[1].add(1e-6).log()[:, None],
    "densities": _densities,
    "members": lambda e: _of_each_member(e)[:, :_MAX_MEMBERS].flatten(1),
    "latents": lambda e: _of_each_member(e).mean(1),
    "texture": lambda e: e.textures[0].mean(1),
    "textures": lambda e: torch.cat([*e.textures], dim=2).mean(1),
    "structure": lambda e: cast(Tensor, e.structure).mean(1),
    "activity": lambda e: cast(Tensor, e.activity),
}
