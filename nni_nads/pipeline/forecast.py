"""The time and disk that a run will take, told before the long work starts."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from .. import hardware
from ..errors import NadsError
from ..extractors.extraction import Extraction
from ..flow import Flow
from .plan import Plan, build_space
from .run import Run

log = logging.getLogger(__name__)

_HARD_COST, _RELAXED_COST = 1.3, 3.5  # of a search's pass, against a member's
_TIMED_BATCH = 128


def forecast(run: Run, plan: Plan) -> None:
    seconds, weights = _flows(plan)
    disk, free = weights + _cache_bytes(plan), shutil.disk_usage(run.folder).free
    if disk > free:
        raise NadsError(
            f"The run needs about {disk / 1e6:,.0f} MB, and {run.folder} has {free / 1e6:,.0f} MB "
            "free. Make room, or lower max_items."
        )
    items = plan.training + plan.validation + plan.calibration
    if plan.calibration:
        log.info(
            f"{len(plan.training):,} items for training, {len(plan.validation):,} for validation "
            f"and {len(plan.calibration):,} for calibration."
        )
    else:
        items = plan.references(plan.scales)
        log.info(f"{len(items):,} good photos, which all train and all calibrate.")
    if (groups := len(set(map(plan.group, items)))) < len(items):
        log.info(f"With near duplicates counted once, they are {groups:,}.")
    duration = f"{_duration(seconds)} and " if seconds else ""
    log.info(f"Expect about {duration}{max(1, disk / 1e6):,.0f} MB of disk.")


def _cache_bytes(plan: Plan) -> int:
    extractors, tiling = plan.input.extractors.values(), plan.input.tiling
    held_out = len(plan.validation) + len(plan.calibration)
    if tiling is None:
        each = sum(math.prod(own.shape) * np.dtype(own.dtype).itemsize for own in extractors)
        return each * (len(plan.training) + held_out)
    patches = 0
    for scale in plan.scales:
        each = tiling.patches(tiling.typical, scale)
        patches += each * (len(plan.references(plan.scales)))
        patches += plan.budget.synthetic * min(each, tiling.max_untiled**2)
    return patches * sum(own.shape[0] * np.dtype(own.dtype).itemsize for own in extractors)


def _flows(plan: Plan) -> tuple[float, int]:
    """The seconds and the bytes that the ensembles of flows take, with their features."""
    spec, device, seconds, disk = plan.input, hardware.device(), 0.0, 0
    if spec.backbone and not spec.tiling:
        images = torch.zeros(2, *spec.shape, dtype=torch.uint8, device=device)
        count = len(plan.training) + len(plan.validation) + len(plan.calibration)
        seconds += _timed(partial(Extraction(spec), images, spec.extractors)) * count / 2
    for name, settings in (
        (k, own.settings) for k, own in plan.ensembles.items() if own.is_of_flows
    ):
        flow = build_space(settings, spec.extractors[name].shape, depth=1).random().to(device)
        flow.accelerate()
        x = torch.rand(min(settings.batch_size, _TIMED_BATCH), *flow.shape, device=device)
        per_example = settings.depth * _timed(partial(_step, flow, x)) / len(x)
        passes = settings.search_steps * settings.samples * (settings.strategy != "uniform")
        is_hard = (settings.strategy, settings.estimator) == ("nads", "hard")
        searched = (_HARD_COST if is_hard else _RELAXED_COST) * passes * settings.search_batch_size
        trained = settings.member_steps * settings.batch_size
        seconds += per_example * (searched + settings.members * trained)
        weights = settings.depth * sum(tensor.nbytes for tensor in flow.state_dict().values())
        disk += weights * (2 * settings.members + 16)  # with the supernet and a checkpoint

    return seconds, disk


def _step(flow: Flow, x: torch.Tensor) -> None:
    flow(x).mean().backward()


def _timed(work: Callable[[], object]) -> float:
    for _ in range(2):  # the first call warms up
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return time.perf_counter() - start


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.0f} h" if seconds > 7200 else f"{max(1, seconds / 60):.0f} min"
