import ctypes
import fcntl
import json
import os
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
import yaml

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
ONE_GPU = """
from types import SimpleNamespace
nvmlInit = nvmlShutdown = nvmlDeviceGetHandleByIndex = lambda *_: 0
nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetUtilizationRates = lambda _: SimpleNamespace(gpu=0, memory=0)
nvmlDeviceGetComputeRunningProcesses_v3 = nvmlDeviceGetGraphicsRunningProcesses_v3 = lambda _: []
"""


class Network:
    def __init__(self, is_own):
        self.is_own = is_own

    def require_own(self):
        if not self.is_own:
            pytest.skip("This opens a port, so it needs a network namespace, and that needs root.")

    def exposed(self, *processes):
        """The ports that listen beyond loopback: all in our own network, or else of `processes`."""
        pids = {process.pid for process in processes}
        sockets = [
            connection
            for connection in psutil.net_connections()
            if self.is_own or connection.pid in pids
        ]
        listening = [
            connection.laddr for connection in sockets if connection.status == psutil.CONN_LISTEN
        ]
        loopback = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
        return {address.port for address in listening if address.ip not in loopback}


@pytest.fixture
def network():
    """Moves the test, and all that it starts, into a new network namespace, where it may."""
    if sys.platform != "linux":
        yield Network(False)
        return
    libc = ctypes.CDLL(None)
    with Path("/proc/self/ns/net").open() as way_back:
        if is_own := libc.unshare(CLONE_NEWNET) == 0:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        yield Network(is_own)
        if is_own:
            assert libc.setns(way_back.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(scope="session")
def forked_python():
    """A faster stand-in for `python -m` in a trial's command."""
    if sys.platform != "linux":
        yield "python -m"
        return
    script = str(Path(__file__).with_name("forkserver.py"))
    # Not tmp_path: a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, script, str(listener.fileno())]
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True
        )
        listener.close()  # so that trials fail, and do not hang, if the server has died
        yield shlex.join([sys.executable, "-S", script, path])
        os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


class Nnictl:
    """The real nnictl, with a home folder and a port of its own."""

    def __init__(self, home, network, run_module):
        self.home, self.network, self.run_module, self.id = home, network, run_module, None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        self.env = os.environ | {"HOME": str(home), "PATH": path, "XDG_CACHE_HOME": cache}
        # NNI copies its defaults there on first use, and another nnictl could read half a file.
        self.env["NNI_CONFIG_DIR"] = str(home)

    def create(self, shipped, keys=None, /, **class_args):
        self.start("create", "--config", self.config(shipped, keys, **class_args))

    def foreground(self, shipped, keys=None, /, **class_args):
        config = self.config(shipped, keys, **class_args)
        return self.start("create", "--config", config, "--foreground")

    def config(self, shipped, keys=None, /, **class_args):
        """A copy of a shipped experiment, with these `keys` and `classArgs` changed."""
        config = yaml.safe_load((EXPERIMENTS / shipped).read_text())
        config["maxTrialNumber"] = 2  # too low on purpose: a staging tuner sets the limit
        config |= keys or {}
        config["tuner"]["classArgs"] |= class_args
        config["trialCommand"] = config["trialCommand"].replace("python -m", self.run_module)
        config["trialCodeDirectory"] = "."
        (path := self.home / "experiments" / shipped).parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump(config))
        return path

    def start(self, *words, program="nnictl"):
        """The exit status, and the cause of any failure."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        status, self.printed = self._run(program, *words, "--port", self.port)
        if not self.id:
            created = re.search(r"Experiment ID: (\w+)", self.printed)
            assert created, self.printed
            self.id = created[1]
        return status, "".join(self.printed.partition("The experiment failed")[1:]).strip()

    def stop(self):
        self._run("nnictl", "stop", self.id)

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def processes(self):
        """The manager and all that it has started."""
        with suppress(FileNotFoundError, KeyError, psutil.NoSuchProcess):
            manifest = json.loads((self.home / "nni-experiments/.experiment").read_text())
            manager = psutil.Process(manifest[self.id]["pid"])
            if self.id in manager.cmdline():  # its number may have passed to another
                return [manager, *manager.children(recursive=True)]
        return []

    def exposed(self):
        return self.network.exposed(*self.processes())

    def api(self, path, method="GET", **arguments):
        url = f"http://127.0.0.1:{self.port}/api/v1/nni/{path}"
        response = requests.request(method, url, timeout=60, **arguments)
        response.raise_for_status()
        return response.json() if response.text else None

    def until(self, condition):
        for _ in range(3000):
            if result := condition():
                return result
            time.sleep(0.1)
        pytest.fail(f"The experiment hangs: {self.log()}")

    def wait(self):
        """The status in which the experiment ends."""
        return self.until(lambda: {self.api("check-status")["status"]} & {"DONE", "ERROR"}).pop()

    def trials(self):
        trials = sorted(self.api("trial-jobs"), key=lambda trial: trial.get("startTime", 0))
        return [t | yaml.safe_load(t["hyperParameters"][0])["parameters"] for t in trials]

    def log(self, name="nnimanager"):
        return (self.home / "nni-experiments" / self.id / f"log/{name}.log").read_text()

    def _run(self, *words):
        # A file, not a pipe: the manager inherits it and outlives nnictl.
        with (output := self.home / "nnictl.log").open("w") as file:
            options = {"env": self.env, "cwd": self.home, "stdout": file, "stderr": file}
            status = subprocess.run(list(map(str, words)), timeout=600, **options).returncode
        return status, re.sub(r"\x1b\[\d+m", "", output.read_text())


@pytest.fixture
def nnictl(tmp_path, network, forked_python):
    yield (control := Nnictl(tmp_path, network, forked_python))
    control.kill()  # `nnictl stop` would take seconds


@pytest.fixture
def one_gpu(nnictl, tmp_path):
    """NVML shows the experiment one idle GPU."""
    (tmp_path / "pynvml.py").write_text(ONE_GPU)
    paths = [str(tmp_path), nnictl.env.get("PYTHONPATH")]
    nnictl.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
