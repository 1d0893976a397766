"""The TensorBoard button of NNI's web UI."""

import os
from pathlib import Path


def local_output(experiment: Path, trial: str) -> Path:
    """What the button reads with the local training service, in place of $NNI_OUTPUT_DIR."""
    return experiment / "trials" / trial / "output"


def show_in_tensorboard(events: Path, output: Path, name: str) -> None:
    """Make the button of the trial whose folder is `output` show `events`, as the run `name`."""
    # A link inside the folder: NNI would resolve the folder itself into a shell command.
    link = output / "tensorboard" / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(events.resolve(), link.parent.resolve()), True)
