"""What each candidate costs in time, measured on this machine with the whole model around it."""

import math
from collections.abc import Callable, Mapping
from time import perf_counter

import torch
from torch import Tensor

from .mixed import Draws
from .sampler import ArchitectureSampler

_DRAWS_A_CANDIDATE, _FEWEST_DRAWS, _MAX_SECONDS = 3, 40, 30


@torch.no_grad()
def doublings(sampler: ArchitectureSampler, run: Callable[[Mapping[str, Draws]], object]) -> Tensor:
    """Return how often each candidate doubles the time of `run`, shaped as the sampler's logits.

    It times architectures drawn from the sampler, and regresses the logarithm of their times on
    their choices. So a candidate is also charged for what it switches on elsewhere in the model.
    """
    chosen: list[list[int]] = []
    log_times, end = [], perf_counter() + _MAX_SECONDS
    count = max(_FEWEST_DRAWS, _DRAWS_A_CANDIDATE * int(sampler.possible.sum()))
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        while len(chosen) < count and perf_counter() < end:
            draws, _ = sampler.discrete(1)
            chosen.append([draw.candidates[0] for draw in draws.values()])
            log_times.append(math.log2(min(_seconds(run, draws) for _ in range(2))))
    return sampler.effects(chosen, log_times)


def _seconds(run: Callable[[Mapping[str, Draws]], object], draws: Mapping[str, Draws]) -> float:
    start = perf_counter()
    run(draws)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return perf_counter() - start
