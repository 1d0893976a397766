"""Training and scoring: one member against normflows' Glow, on the same batches."""

import itertools
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import normflows
import torch
from timing import fastest, race

from nni_nads import hardware
from nni_nads.detection.spaces import build_flow
from nni_nads.detection.storage import read_tensors
from nni_nads.flow.layers import Logit
from nni_nads.pipeline.batches import Batches
from nni_nads.pipeline.callbacks import held_out_loss
from nni_nads.pipeline.member import train_member_view
from nni_nads.pipeline.plan import Plan, space_sizes
from nni_nads.pipeline.run import SEARCH, Run
from nni_nads.pipeline.search import examples_of
from nni_nads.pipeline.stages import run_stage
from nni_nads.progress import Progress
from nni_nads.settings import Settings

QUICK = Settings()
WIDTHS, LEARNING_RATES = (32, 64, 128), (1e-3, 3e-3, 1e-2)
TRIALS_IN_BUDGET = 25  # a tuning trial takes this share of the peer's training time
HELD_OUT = 512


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


def train_peer(peer: PeerGlow, batches: Batches, rate: float, budget: float) -> None:
    """With our optimiser, clipping and schedule, for `budget` seconds."""
    optimizer = torch.optim.Adam(peer.parameters(), rate, (0.9, 0.99), fused=True)
    start = time.perf_counter()
    for step in itertools.count():
        if (share := (time.perf_counter() - start) / budget) >= 1:
            return
        optimizer.param_groups[0]["lr"] = rate * min(20 * share, 1, 2 * (1 - share))
        x = batches.batch(step).to(hardware.device())
        optimizer.zero_grad()
        (-peer(x).mean() / (x[0].numel() * math.log(2))).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()


def member_race(data: Path, work: Path, budget: float, repeats: int) -> dict[str, Any]:
    # The search only chooses the architecture. Its weights would be training that is not timed.
    given = {"features": "none", "search_steps": 500, "warm_start": False}
    run = Run(Settings(data=str(data), out=str(work), **given))
    with run.claimed():
        run_stage(run, SEARCH)
    plan = Plan.read(run.plan_file)
    shape, examples = plan.input.shape, examples_of(run, plan, "pixels")
    batches = Batches(examples, plan.rows("training"), QUICK.batch_size, 1, seed=0)
    x = batches.batch(0).to(hardware.device())

    def trained(width: int, rate: float, seconds: float) -> tuple[float, PeerGlow]:
        torch.manual_seed(0)
        peer = PeerGlow(shape, width, best_mode[width])
        train_peer(peer, batches, rate, seconds)
        bits = 8 + held_out_loss(peer, examples, plan.rows("validation")[:HELD_OUT])
        return (bits if math.isfinite(bits) else math.inf), peer

    def three_steps(peer: PeerGlow, mode: str) -> None:
        for _ in range(3):
            peer.set_mode(mode)(x).mean().backward()

    untrained = {width: PeerGlow(shape, width, modes()[0]) for width in WIDTHS}
    best_mode = {
        width: fastest({mode: partial(three_steps, peer, mode) for mode in modes()})
        for width, peer in untrained.items()
    }
    trials = {
        t: trained(*t, budget / TRIALS_IN_BUDGET)[0]
        for t in itertools.product(WIDTHS, LEARNING_RATES)
    }
    width, rate = min(trials, key=trials.__getitem__)
    target, peer = trained(width, rate, budget)

    # The schedule needs its length beforehand, so ours starts afresh until a length is enough.
    steps, attempts = 100, []
    while True:
        rounds: list[Progress] = []
        plan.views["pixels"] = plan.views["pixels"].model_copy(update={"member_steps": steps})
        stage = f"member-of-{steps}-steps"
        result = train_member_view(run, plan, stage, "pixels", rounds.append)
        attempts.append({"steps": steps, "seconds": result["seconds"], "bits": result["default"]})
        reached = [r.figures["seconds"] for r in rounds if r.figures["default"] <= target]
        if reached or result["seconds"] > 0.9 * budget:
            break
        longer = next(
            s
            for s in (budget / 5, budget / 2.2, budget)
            if s > 1.4 * result["seconds"] or s == budget
        )
        steps = round(steps * longer / result["seconds"])

    member = build_flow("glow", shape, space_sizes(plan.views["pixels"]), result["architecture"])
    member.load_state_dict(read_tensors(run.weights(stage, "pixels")))
    member.to(hardware.device()).accelerate()
    images = examples.held_out(plan.rows("validation")[:1024]).to(hardware.device())
    with torch.no_grad():
        variants = {
            f"{mode}, batch {size}": lambda mode=mode, size=size: list(
                map(peer.set_mode(mode), images.split(size))
            )
            for mode in modes()
            for size in (64, 256)
        }
        best = fastest(variants)
        ours = {"ours": lambda: list(map(member, images.split(256))), "normflows": variants[best]}
        scoring = race(ours, len(images), 3 * repeats)
    return {
        "shape": shape,
        "peer": {"width": width, "learning_rate": rate, "mode": best_mode[width], "bits": target},
        "peer_trials": {f"{w} {r}": bits for (w, r), bits in trials.items()},
        "our_width": QUICK.width,
        "our_attempts": attempts,
        "reached": bool(reached),  # if not, both ratios are upper bounds
        "training": budget / (reached[0] if reached else result["seconds"]),
        "scoring": scoring["ours"]["images_per_second"] / scoring["normflows"]["images_per_second"],
        "peer_scoring_mode": best,
        "scoring_race": scoring,
    }
