import socket

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fail a test before it looks up any other host, whatever the code under test catches."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"the test reached for {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def images():
    """Six colour images, `(6, 10, 12, 3)`."""
    return np.random.default_rng(0).integers(0, 256, (6, 10, 12, 3), np.uint8)
