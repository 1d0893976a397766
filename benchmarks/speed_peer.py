"""normflows' Glow at its best settings, with the levels, steps, batches and logit of a member."""

import itertools
import math
import time
from functools import partial
from typing import Any

import normflows
import torch
from timing import fastest

from nni_nads import DensityEstimation
from nni_nads.common import hardware
from nni_nads.flow.layers import Logit
from nni_nads.settings import Optimizer, Settings
from nni_nads.training.batches import Batches
from nni_nads.training.callbacks import mean_loss

QUICK = Settings()
WIDTHS, LEARNING_RATES = (32, 64, 128), (1e-3, 3e-3, 1e-2)
TRIALS_IN_BUDGET = 25  # a tuning trial takes this share of the peer's training time


class Network(torch.nn.Module):
    """A coupling network in its own precision and layout. The flow around it stays exact."""

    def __init__(self, network: torch.nn.Module, mode: str) -> None:
        super().__init__()
        self.layout = torch.channels_last if "channels_last" in mode else torch.contiguous_format
        self.network, self.bfloat16 = network.to(memory_format=self.layout), "bfloat16" in mode

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.network(x.contiguous(memory_format=self.layout)).float().contiguous()


class PeerGlow(torch.nn.Module):
    def __init__(self, shape: tuple[int, ...], width: int, mode: str) -> None:
        super().__init__()
        channels, rows, columns = shape
        priors, levels = [], []
        for level in range(QUICK.levels, 0, -1):
            inner = channels << level + 1
            blocks = [normflows.flows.GlowBlock(inner, width) for _ in range(QUICK.depth)]
            levels.append([*blocks, normflows.flows.Squeeze()])
            leaving = inner if level == QUICK.levels else inner // 2
            priors.append(
                normflows.distributions.DiagGaussian((leaving, rows >> level, columns >> level))
            )
        merges = [normflows.flows.Merge() for _ in range(QUICK.levels - 1)]
        self.model = normflows.MultiscaleFlow(priors, levels, merges, class_cond=False)
        self.couplings = [(m, m.param_map) for m in self.modules() if hasattr(m, "param_map")]
        self.set_mode(mode).to(hardware.device())

    def set_mode(self, mode: str) -> "PeerGlow":
        for coupling, network in self.couplings:
            coupling.param_map = Network(network, mode)
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, log_det = Logit()(x)  # our preprocessing, which is worth more than a bit on MNIST
        return self.model.log_prob(y, None) + log_det.sum((1, 2))


def modes() -> list[str]:
    precisions = ["float32", "bfloat16"][: 1 + hardware.has_bfloat16()]
    return [f"{p} {layout}" for p in precisions for layout in ("contiguous", "channels_last")]


def train(peer: PeerGlow, batches: Batches, name: Optimizer, rate: float, budget: float) -> int:
    """With our clipping and schedule, for `budget` seconds. Returns the steps taken."""
    recipe = DensityEstimation(optimizer=name).recipe
    optimizer = recipe.build(peer.parameters(), rate, (0.9, 0.99))
    start, step = time.perf_counter(), 0
    while (share := (time.perf_counter() - start) / budget) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(20 * share, 1, (1 - share) / recipe.fall)
        x = batches.batch(step).to(hardware.device())
        optimizer.zero_grad()
        (-peer(x).mean() / (x[0].numel() * math.log(2))).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        step += 1
    return step


def best_peer(
    batches: Batches, held_out: range, optimizer: Optimizer, budget: float
) -> tuple[PeerGlow, dict[str, Any]]:
    """The winner of short trials, trained for `budget` seconds; and its figures."""
    x = batches.batch(0).to(hardware.device())

    def three_steps(peer: PeerGlow, mode: str) -> None:
        for _ in range(3):
            peer.set_mode(mode)(x).mean().backward()

    untrained = {width: PeerGlow(x.shape[1:], width, modes()[0]) for width in WIDTHS}
    best_mode = {
        width: fastest({mode: partial(three_steps, peer, mode) for mode in modes()})
        for width, peer in untrained.items()
    }

    def trained(width: int, rate: float, seconds: float) -> tuple[PeerGlow, dict[str, Any]]:
        torch.manual_seed(0)
        peer = PeerGlow(x.shape[1:], width, best_mode[width])
        steps = train(peer, batches, optimizer, rate, seconds)
        bits = 8 + mean_loss(peer, batches.examples.held_out(held_out))
        settings = {"width": width, "learning_rate": rate, "mode": best_mode[width]}
        return peer, settings | {"steps": steps, "bits": bits if math.isfinite(bits) else math.inf}

    trials = {
        t: trained(*t, budget / TRIALS_IN_BUDGET)[1]["bits"]
        for t in itertools.product(WIDTHS, LEARNING_RATES)
    }
    peer, figures = trained(*min(trials, key=trials.__getitem__), budget)
    return peer, figures | {"trials": {f"{w} {r}": bits for (w, r), bits in trials.items()}}
