"""Sets up a resumable Lightning fit, for a search or a member, on one device or several."""

import atexit
import io
import logging
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from pytorch_lightning import Callback
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from ..common import hardware
from ..common.files import write_bytes
from ..errors import NadsError
from ..search.host import Lightning, Trainer
from ..settings import Settings
from .batches import Batches
from .callbacks import Round, Rounds, SaveRound
from .evaluator import DensityEstimation

GRADIENT_CLIP = 1.0
_ROUNDS, _MIN_ROUND, _MAX_ROUND = 10, 5, 500


def round_length(steps: int) -> int:
    """Return the number of steps between checkpoints: about a tenth of all `steps`."""
    return min(steps, _MAX_ROUND, max(_MIN_ROUND, math.ceil(steps / _ROUNDS)))


@contextmanager
def resumable(
    settings: Settings,
    steps: int,
    checkpoint: Path,
    report: Callable[[Round], object],
    callbacks: Sequence[Callback],
    *loaders: Batches,
) -> Iterator[Lightning]:
    """Yield an NNI evaluator that trains a density for `steps`, resuming from any `checkpoint`.

    `loaders` are the training batches and, for a search, the validation batches too.
    """
    rounds, devices = math.ceil(steps / loaders[0].steps), settings.devices
    module = DensityEstimation(
        settings.learning_rate,
        decay_steps=rounds * loaders[0].steps if settings.decay else None,
        bfloat16=hardware.uses_bfloat16(settings.precision),
        optimizer=settings.optimizer,
        weight_decay=settings.weight_decay,
    )
    with _quiet(), _relayed(report, devices) as relay, _parallel(devices) as parallel:
        trainer = Trainer(
            max_epochs=rounds,
            accelerator=hardware.device().type,
            devices=devices,
            strategy=parallel,
            use_distributed_sampler=False,
            gradient_clip_val=None if loaders[1:] else GRADIENT_CLIP,  # a strategy clips by itself
            callbacks=[*callbacks, Rounds(loaders, relay), SaveRound(checkpoint)],
            plugins=[_SafeCheckpoints()],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        resume = {"ckpt_path": checkpoint} if checkpoint.exists() else {}
        with suppress(SIGTERMException):  # which would exit with status 0
            yield Lightning(module, trainer, *loaders, fit_kwargs=resume)
    if trainer.received_sigterm:  # Lightning ignores one that arrives during the last step
        sys.exit(128 + signal.SIGTERM)


class _SafeCheckpoints(TorchCheckpointIO):
    """Writes checkpoints atomically, and loads only tensors and plain values from them."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_bytes(Path(path), content.getvalue())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise NadsError(f"{path} is damaged. Delete it to start that stage again.") from error


class _LoopbackDDP(DDPStrategy):
    """DDP whose ranks find each other through a file, since torch's TCP store is open to all."""

    def __init__(self, store_file: Path) -> None:
        # Spawned ranks run this fit alone. Plain DDP would run the whole command again.
        super().__init__(start_method="spawn", find_unused_parameters=True)
        self.store_file = store_file

    def setup_distributed(self) -> None:
        interfaces = psutil.net_if_addrs().items()
        loopback = next(
            name for name, addresses in interfaces for a in addresses if a.address == "127.0.0.1"
        )
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        torch.distributed.init_process_group(
            self._get_process_group_backend(),
            store=torch.distributed.FileStore(str(self.store_file), self.num_processes),
            rank=self.local_rank,
            world_size=self.num_processes,
            device_id=self.root_device if self.root_device.type == "cuda" else None,
        )
        atexit.register(torch.distributed.destroy_process_group)
        super().setup_distributed()  # which keeps a group that exists


@contextmanager
def _parallel(devices: int) -> Iterator[DDPStrategy | str]:
    if devices == 1:
        yield "auto"
        return
    with tempfile.TemporaryDirectory() as folder:
        yield _LoopbackDDP(Path(folder, "ranks"))


@contextmanager
def _relayed(
    report: Callable[[Round], object], devices: int
) -> Iterator[Callable[[Round], object]]:
    """Yield a `report` that spawned ranks can call, since only this process may talk to NNI."""
    if devices == 1:
        yield report
        return
    queue: Any = multiprocessing.get_context("spawn").SimpleQueue()

    def listen() -> None:
        for finished in iter(queue.get, None):
            report(finished)

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        yield queue.put
    finally:
        queue.put(None)
        listener.join()


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Lightning's banners and advice, which concern a trainer that the user never sees."""
    names = ("pytorch_lightning", "lightning_fabric", "nni.nas")
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(nni|pytorch_lightning|lightning_fabric)\.")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
