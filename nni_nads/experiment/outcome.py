"""Waiting for `nnictl --foreground`, and giving it an exit status. By itself it always has 0."""

import re
import time
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

import requests
from nni.runtime.log import silence_stdout

from .manager import NO_LIMIT, Manager, url_of
from .terminal import showing_progress

_GRACE = 5  # seconds in which a staging tuner lowers its limit, once its last trial has ended


def wait_for_failure(experiment: Any) -> str | None:
    """Show the experiment until it ends, and stop it. Return why it failed, or None, for `exit`."""
    try:
        cause = _wait(experiment)
    except KeyboardInterrupt:
        cause = f"it was interrupted. `nnictl resume {experiment.id}` goes on from here."
    except requests.ConnectionError:
        with suppress(TimeoutExpired):
            experiment._proc.wait(60)  # the manager allows itself a minute to shut down
            experiment._proc = None  # or NNI would try to stop it, with a traceback
        cause = "NNI's manager was stopped before the end."
    silence_stdout()  # so that the result or the cause is the last on the terminal
    experiment.stop()
    return cause and f"The experiment failed: {cause}"


def _wait(experiment: Any) -> str | None:
    """Wait for the status ERROR or DONE, and return any cause of failure.

    DONE is not yet success: it means only that the trials or the time are used up.
    """
    manager = Manager(url_of(experiment.port, experiment.url_prefix))
    logs = Path(experiment.get_experiment_profile()["logDir"], "log")
    deadline = time.monotonic() + _GRACE
    with showing_progress(manager, logs / "nnictl_stdout.log") as refresh:
        while True:
            status, asked = experiment.get_status(), time.monotonic()
            # Before the refresh, since a staging tuner prints its result and then sets the limit.
            limit = experiment.get_experiment_profile()["params"].get("maxTrialNumber")
            refresh()
            if status == "ERROR":
                return _error(logs)
            if status != "DONE":
                deadline = time.monotonic() + _GRACE
            elif (trials := manager.trials()) and limit != NO_LIMIT:
                return _all_failed(trials)
            elif time.monotonic() > deadline:
                return "maxExperimentDuration ran out before the work was done."
            # Listing thousands of trials is slow, and must leave the manager time for its work.
            time.sleep(min(max(0.25, 10 * (time.monotonic() - asked)), _GRACE))


def _error(logs: Path) -> str:
    """Return the tuner's error from the manager's log, since the status does not include it."""
    log = logs / "nnimanager.log"
    since_start = log.read_text(encoding="utf-8").rpartition("Start NNI manager")[2]
    if "Tuner did not connect" in since_start:
        printed = (logs / "nnictl_stderr.log").read_text(encoding="utf-8", errors="replace")
        own = printed.rpartition("-" * 80)[2].partition("Error: tuner_command_channel")[0]
        return f"the tuner did not start.\n{own[-2000:].strip()}".strip()
    pattern = r"ERROR \(NNIManager\) (?:Dispatcher error: )?(.*?)\n(?:\[\d{4}-|\Z)"
    first = re.search(pattern, since_start, re.DOTALL)
    return first[1] if first else f"see {log}."


def _all_failed(trials: list[dict[str, Any]]) -> str | None:
    if any(trial["status"] != "FAILED" for trial in trials):
        return None
    path = Path(trials[-1].get("logPath", ""), "trial.stderr")  # on its host, if that is remote
    printed = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    return f"every trial failed. See {path}\n{printed[-2000:]}".strip()
