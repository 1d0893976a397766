"""Starting NNI's manager: on loopback alone, since it has no login, and on a busy machine too."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import Any
from unittest.mock import patch

import requests
from nni.experiment import Experiment, launcher

from ..errors import NadsError
from .manager import url_of

_LOOPBACK = {None, "localhost", "127.0.0.1", "::1"}
_PATIENCE = 120  # seconds
_starting = threading.Lock()  # NNI takes no arguments for Node, so its Popen is replaced meanwhile


@contextmanager
def on_loopback(experiment: Experiment, port: int) -> Iterator[None]:
    """Bind a manager that starts within the block to loopback, unless `nniManagerIp` is set."""
    scripts = ["spawn.cjs", "patience.cjs"]
    if closed := _addresses(experiment) <= _LOOPBACK:
        scripts.append("listen.cjs")
    # As arguments: NODE_OPTIONS would pass on to the trials, and to any Node program of theirs.
    preloads = [f"--require={Path(__file__).with_name(script)}" for script in scripts]

    def popen(command: list[str], **options: Any) -> Popen:
        manager = Popen([command[0], *preloads, *command[1:]], **options)
        _wait_until_ready(manager, port, experiment.url_prefix)
        return manager

    def true_urls(record: logging.LogRecord) -> bool:
        """Correct NNI's log line, which lists a URL for every network interface."""
        if closed and str(record.msg).startswith("Web portal URLs"):
            record.msg = re.sub(r"http://.*:", "http://127.0.0.1:", record.msg)
        return True

    (log := logging.getLogger("nni.experiment")).addFilter(true_urls)
    try:
        with _starting, patch.object(launcher, "Popen", popen):
            yield
    finally:
        log.removeFilter(true_urls)


def _wait_until_ready(manager: Popen, port: int, prefix: str | None) -> None:
    """Wait while the manager starts. NNI gives it three seconds, and then kills it."""
    url = f"{url_of(port, prefix)}/api/v1/nni/check-status"
    deadline = time.monotonic() + _PATIENCE
    with requests.Session() as session:
        session.trust_env = False
        while manager.poll() is None and time.monotonic() < deadline:
            with suppress(requests.RequestException):
                if session.get(url, timeout=_PATIENCE).ok:
                    return
            time.sleep(0.05)


def _addresses(experiment: Any) -> set[str | None]:
    """Return each `nniManagerIp` of the config, and None for a local service without one."""
    config = experiment.config.canonical_copy()
    services = config.training_service
    addresses = set()
    for service in services if isinstance(services, list) else [services]:
        address = service.nni_manager_ip or config.nni_manager_ip
        if address is None and service.platform != "local" and experiment._action != "view":
            raise NadsError(
                f"Trials on the platform {service.platform!r} cannot reach NNI's manager, which "
                "listens on loopback. Set nniManagerIp to this machine's address as they reach "
                "it. That opens the port to the network, with no login."
            )
        addresses.add(address)
    return addresses
