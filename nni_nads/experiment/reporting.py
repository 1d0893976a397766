"""What every trial does for NNI: taking its parameters, and reporting progress and failure."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nni
import torch

from ..common import hardware
from ..common.files import write_text
from ..common.progress import Progress
from ..common.web_ui import local_output, show_in_tensorboard
from ..errors import NadsError
from .manager import Manager, unescaped


def start_trial(tuner: str, command: str) -> dict[str, Any]:
    """Return this trial's parameters, or exit with advice if it runs outside an experiment.

    They are looked up by the trial's id. NNI hands parameters out in the order in which trials ask,
    so two that start together may get each other's, and the tuner would then mix up their ends.
    """
    if not (handed := unescaped(nni.get_next_parameter() or {})):
        sys.exit(f"This is the trial command of {tuner}. Without nnictl, use `{command}`.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nni_nads").setLevel(logging.INFO)
    # A resumed trial is handed its own, and these may name a port that the manager has left.
    if nni.trial._params["parameter_source"] == "resumed":
        return handed
    return Manager(handed["manager"]).parameters_of(nni.get_trial_id())


def share_cores(peers: int) -> None:
    """Limit torch to this trial's share of the cores, when `peers` trials run at once."""
    hardware.keep_freed_memory()
    torch.set_num_threads(max(1, torch.get_num_threads() // peers))


def ranked(figures: Mapping[str, float]) -> dict[str, float]:
    """Return a stage's figures, with a "default" by which the web UI can rank all stages.

    That is minus the first flows' bits per dimension, since the web UI takes higher as better.
    """
    bits = [value for name, value in figures.items() if name.endswith("bits_per_dim")]
    if not bits:  # photos have no flows, and only their last stage has figures
        return dict(figures)
    return {**figures, "default": -figures.get("held_out_bits_per_dim", bits[0])}


def report_progress(progress: Progress) -> None:
    if progress.figures:
        share = progress.done / progress.total
        nni.report_intermediate_result(ranked(progress.figures) | {"progress": share})


def link_tensorboard(events: Path) -> None:
    """Make the web UI's button show `events` for this trial."""
    output = Path(os.environ["NNI_OUTPUT_DIR"])
    events.mkdir(parents=True, exist_ok=True)
    show_in_tensorboard(events, output, "run")
    if output.parent.parent.name == "local-env":
        show_in_tensorboard(events, local_output(output.parents[3], output.name), "run")


@contextmanager
def recording_failure(path: Path) -> Iterator[None]:
    """Write the cause of an exception to `path`, since NNI tells a tuner only that it happened."""
    path.unlink(missing_ok=True)
    try:
        yield
    except Exception as error:
        write_text(path, str(error) if isinstance(error, NadsError) else repr(error))
        raise
