"""The time and disk that a run will take, told before the long work starts."""

import logging
import shutil
import time
from collections.abc import Callable
from functools import partial

import torch

from .. import hardware
from ..errors import NadsError
from ..flow import Flow
from ..views.observer import Observer
from .cache import cached_views
from .plan import Plan, build_space
from .run import Run

log = logging.getLogger(__name__)

_HARD_COST, _RELAXED_COST = 1.3, 3.5  # of a search's pass, against a member's
_TIMED_BATCH = 128


def forecast(run: Run, plan: Plan) -> None:
    device = hardware.device()
    disk = sum(view.row_bytes * len(plan.items) for view in cached_views(run, plan).values())
    seconds = 0.0
    if plan.input.backbone is not None:
        images = torch.zeros(2, *plan.input.shape, dtype=torch.uint8, device=device)
        seconds += _timed(partial(Observer(plan.input), images)) * len(plan.items) / 2
    for view, settings in plan.views.items():
        flow = build_space(settings, plan.input.views[view].shape, depth=1).random().to(device)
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

    check_disk(run, disk)
    log.info(
        f"{len(plan.training):,} items for training, {len(plan.validation):,} for validation and "
        f"{len(plan.calibration):,} for calibration. Expect about {_duration(seconds)} and "
        f"{max(1, disk / 1e6):,.0f} MB of disk."
    )


def check_disk(run: Run, disk: int) -> None:
    free = shutil.disk_usage(run.folder).free
    if disk > free:
        raise NadsError(
            f"The run needs about {disk / 1e6:,.0f} MB, and {run.folder} has {free / 1e6:,.0f} MB "
            "free. Make room, or lower max_items."
        )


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
