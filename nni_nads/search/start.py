"""Starts p(a) at the architectures whose untrained networks score best."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import scipy.stats
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from .mixed import Draws, Mixed
from .proxies import Proxies
from .sampler import ArchitectureSampler

PROBES = 400  # networks that are scored, each on PROBED_EXAMPLES
PROBED_EXAMPLES = 16
_FEWEST_PROBES, _ROUNDS = 100, 4
_SHARPNESS = 20.0  # logits for each unit of merit
_WIDEST_GAP = 4.0  # between a choice's logits, so that the data can still overturn the start


def has_untrained_candidates(model: nn.Module) -> bool:
    """Return whether some candidates must learn before they can be judged by their likelihood.

    None must if none has weights. Nor must they where a layer of zeros hides them all alike, as in
    a flow that starts as the identity.
    """
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | _ConvNd))
    if any(not is_lazy(layer.weight) and not layer.weight.any() for layer in layers):
        return False
    return any(any(True for _ in m.parameters()) for m in model.modules() if isinstance(m, Mixed))


def is_worth_probing(sampler: ArchitectureSampler, probes: int) -> bool:
    """Return whether there are enough probes, and too many architectures for the search to try."""
    return probes >= _FEWEST_PROBES and math.prod(map(len, sampler.values.values())) > 2 * PROBES


def start_logits(
    sampler: ArchitectureSampler,
    score: Callable[[Mapping[str, Draws]], Proxies],
    probes: int,
    has_time: Callable[[], bool],
) -> Tensor:
    """Return the sampler's logits, tilted towards the candidates of the networks that score best.

    The networks' merit is regressed on their choices. Each round draws nearer to the best so far,
    since a candidate's worth depends on those around it.
    """
    given = sampler.log_probabilities().detach()
    chosen: list[list[int]] = []
    scores: list[Proxies] = []
    tilt = torch.zeros_like(given)
    for done in range(_ROUNDS):
        for _ in range(probes // _ROUNDS):
            if scores and not has_time():
                break
            draws, _ = sampler.discrete(1, logits=given + tilt * done / _ROUNDS)
            chosen.append([draw.candidates[0] for draw in draws.values()])
            scores.append(score(draws))
        tilt = _SHARPNESS * sampler.effects(chosen, merits(scores))
        best = tilt.masked_fill(~sampler.possible, -math.inf).amax(1, keepdim=True)
        tilt = (tilt - best).clamp_min(-_WIDEST_GAP)
    return given + tilt


def merits(scores: list[Proxies]) -> list[float]:
    """Return each network's rank in capacity plus its trainability, both from 0 to 1.

    The proxies of capacity largely agree, so together they get one vote. They are joined as in
    AZ-NAS, by the logarithms of their ranks, so that no proxy makes up for another that is poor.
    """
    table = np.array(scores)
    log_ranks = np.log(scipy.stats.rankdata(table[:, 1:], axis=0))
    return (scipy.stats.rankdata(log_ranks.sum(1)) / len(table) + table[:, 0]).tolist()
