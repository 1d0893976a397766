"""Noticing for NNI's remote service that a host is gone.

NNI itself notices only when TCP gives up, after a quarter of an hour. Until then it hands that host
trials, and waits for an answer for ever.
"""

import logging
import socket
import time

from ..errors import NadsError
from .manager import Manager

log = logging.getLogger("nni.nads")

_PAUSE, _GRACE = 15, 20  # seconds between checks, and for which a host may be silent
_RECONNECTING = 35  # NNI allows a dropped connection 30 s


class Hosts:
    def __init__(self, manager: Manager) -> None:
        machines = manager.config["trainingService"].get("machineList", ())
        self.manager, self.checked, self.lost = manager, time.monotonic(), 0
        # By the numbers that NNI gives their workers.
        self.alive = {k: (own["host"], own.get("port", 22)) for k, own in enumerate(machines, 1)}

    def watch(self) -> None:
        if time.monotonic() - self.checked > _PAUSE:
            self.settle()

    def settle(self) -> None:
        """Return once every host answers, or has been given up by NNI too."""
        start = time.monotonic()
        while silent := [k for k, address in self.alive.items() if not _answers(address)]:
            if time.monotonic() - start < _GRACE:
                time.sleep(1)
                continue
            for worker in silent:
                log.warning(f"The host {self.alive.pop(worker)[0]} is lost.")
                self.lost += 1
                self.manager.drop_connection(worker)
            if not self.alive:
                raise NadsError("No host answers. Start again once they do: finished work is kept.")
            time.sleep(_RECONNECTING)
            start = time.monotonic()
        self.checked = time.monotonic()


def _answers(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError:
        return False
    return True
