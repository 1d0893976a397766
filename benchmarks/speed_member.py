"""Training and scoring: one member against normflows' Glow, on the same batches."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from speed_peer import QUICK, PeerGlow, best_peer, modes
from timing import Work, fastest, race

from nni_nads.common import hardware
from nni_nads.common.files import read_json
from nni_nads.common.progress import unwatched
from nni_nads.common.tensors import read_tensors
from nni_nads.flow import Flow
from nni_nads.flow.spaces import FlowSpec
from nni_nads.method.cache import RowCache
from nni_nads.method.fit import run_flow_stage
from nni_nads.pipeline.planning import read_plan
from nni_nads.pipeline.stages import run_stage
from nni_nads.run.folder import SEARCH, Run, member_stage
from nni_nads.settings import Optimizer, Settings
from nni_nads.training.batches import Batches

WIDTHS = (QUICK.width, QUICK.width // 2)
SHARES = (0.12, 0.25, 0.42, 0.7, 1)  # of the peer's time, which our attempts aim at in turn
HELD_OUT = 512
SCORING_BATCHES = (64, 256)


def searched(data: Path | str, work: Path, width: int) -> RowCache:
    # The search only chooses the architecture. Its weights would be training that is not timed.
    given = {"features": "none", "warm_start": False, "precision": "bfloat16", "width": width}
    given |= {"depth": QUICK.depth, "weight_decay": 0}  # as the peer has
    run = Run(Settings(data=str(data), out=str(work / f"width-{width}"), **given))
    with run.claimed():
        run_stage(run, SEARCH)
    return RowCache(run, read_plan(run))


def trained(cache: RowCache, steps: int) -> tuple[Flow, dict[str, float]]:
    """The run's first member, from scratch."""
    run, flows, stage = cache.run, cache.plan.flows, member_stage(0)
    settings = flows["pixels"] = flows["pixels"].model_copy(update={"member_steps": steps})
    run.result(stage, "pixels").unlink(missing_ok=True)
    run_flow_stage(cache, stage, unwatched)
    result, weights = (
        read_json(run.result(stage, "pixels")),
        read_tensors(run.weights(stage, "pixels")),
    )
    member = (
        FlowSpec(**result["member"])
        .restore(cache.examples("pixels").shape, weights)
        .to(hardware.device())
    )
    figures = {"steps": steps, "seconds": result["seconds"], "bits": result["default"]}
    print(f"Width {settings.width}: {figures}", file=sys.stderr)
    return member, figures


def chase(cache: RowCache, target: float, times: list[float]) -> tuple[Flow, dict[str, Any]]:
    """The schedule needs its length beforehand, so ours starts afresh until a length is enough."""
    member, last = trained(cache, 200)
    attempts = [last]
    for seconds in times:
        if last["bits"] <= target:
            break
        steps = max(200, round(last["steps"] * seconds / last["seconds"]))
        member, last = trained(cache, steps if steps < 5000 else 500 * round(steps / 500))
        attempts.append(last)
    return member, last | {"reached": last["bits"] <= target, "attempts": attempts}


def seconds_to(target: float, attempts: list[dict[str, float]]) -> float:
    """Between the last two attempts, with bits taken as linear in the logarithm of time."""
    bits, seconds = ([attempt[key] for attempt in attempts[:-3:-1]] for key in ("bits", "seconds"))
    return (
        seconds[0] if bits[0] > target else float(np.exp(np.interp(target, bits, np.log(seconds))))
    )


@torch.no_grad()
def scoring_race(
    members: dict[int, Flow], peer: PeerGlow, images: torch.Tensor, repeats: int
) -> dict[str, dict[str, Any]]:
    """Everyone in their fastest precision, memory format and batch."""

    def ours(member: Flow, mode: str, size: int) -> None:
        with torch.autocast(images.device.type, torch.bfloat16, enabled="bfloat16" in mode):
            list(map(member, images.split(size)))

    def theirs(mode: str, size: int) -> None:
        list(map(peer.set_mode(mode), images.split(size)))

    scorers = {f"width {width}": partial(ours, member) for width, member in members.items()}
    contenders: dict[str, Work] = {}
    chosen = {}
    for name, score in (scorers | {"normflows": theirs}).items():
        options = modes() if name == "normflows" else modes()[::2]
        variants = {
            f"{m}, batch {n}": partial(score, m, n) for m in options for n in SCORING_BATCHES
        }
        chosen[name] = fastest(variants)
        contenders[name] = variants[chosen[name]]
    rates = race(contenders, len(images), repeats)
    return {name: rate | {"mode": chosen[name]} for name, rate in rates.items()}


def member_race(
    data: Path | str, work: Path, budget: float, repeats: int, peer_optimizer: Optimizer
) -> dict[str, Any]:
    cache = searched(data, work, WIDTHS[0])
    examples = cache.examples("pixels")
    validation = examples.validation
    batches = Batches(examples, examples.training, QUICK.batch_size, 1, seed=0)
    peer, theirs = best_peer(batches, validation[:HELD_OUT], peer_optimizer, budget)
    print(f"normflows: {theirs}", file=sys.stderr)

    times = [share * budget for share in SHARES]
    members, ours = {}, {}
    wide, narrow = WIDTHS
    members[wide], ours[wide] = chase(cache, theirs["bits"], times)
    if ours[wide]["seconds"] < budget / 3:  # so a narrower one may get there too, and score faster
        members[narrow], ours[narrow] = chase(
            searched(data, work, narrow), theirs["bits"], times[1:3]
        )

    images = examples.held_out(validation[:1024]).to(hardware.device())
    scoring = scoring_race(members, peer, images, 3 * repeats)
    # Both ratios are of one member: the narrowest that is as good as the peer.
    width = min((width for width, chased in ours.items() if chased["reached"]), default=wide)
    rate, peer_rate = (scoring[n]["images_per_second"] for n in (f"width {width}", "normflows"))
    return {
        "shape": cache.plan.input.shape,
        "peer": theirs | {"optimizer": peer_optimizer},
        "ours": ours,
        "our_width": width,
        "reached": ours[width]["reached"],  # if not, both ratios are upper bounds
        "training": budget / seconds_to(theirs["bits"], ours[width]["attempts"]),
        "training_by_last_attempt": budget / ours[width]["seconds"],
        "scoring": rate / peer_rate,
        "scoring_race": scoring,
    }
