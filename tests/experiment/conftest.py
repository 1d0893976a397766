import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import yaml

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


class Nnictl:
    """The real nnictl, with a home folder and a port of its own."""

    def __init__(self, home):
        self.home, self.id = home, None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        self.env = os.environ | {"HOME": str(home), "PATH": path, "XDG_CACHE_HOME": cache}

    def create(self, shipped, keys=None, /, **class_args):
        """Start a copy of a shipped experiment, with these `keys` and `classArgs` changed."""
        config = yaml.safe_load((EXPERIMENTS / shipped).read_text()) | (keys or {})
        config["tuner"]["classArgs"] |= class_args
        config["maxTrialNumber"] = 2  # too low on purpose: the tuner sets the limit
        (path := self.home / "experiments" / shipped).parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump(config))
        self._start("create", "--config", path)

    def resume(self):
        self._start("resume", self.id)

    def stop(self):
        if self.id:
            self._run("stop", self.id)

    def api(self, path, method="GET", **arguments):
        url = f"http://127.0.0.1:{self.port}/api/v1/nni/{path}"
        return requests.request(method, url, timeout=60, **arguments).json()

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

    def _start(self, *words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        printed = re.sub(r"\x1b\[\d+m", "", self._run(*words, "--port", self.port))
        self.id = self.id or re.search(r"Experiment ID: (\w+)", printed)[1]

    def _run(self, *words):
        # A file, not a pipe: the manager inherits it and outlives nnictl.
        with (output := self.home / "nnictl.log").open("w") as file:
            command = ["nnictl", *map(str, words)]
            subprocess.run(command, env=self.env, cwd=self.home, stdout=file, stderr=file)
        return output.read_text()


@pytest.fixture
def nnictl(tmp_path):
    yield (control := Nnictl(tmp_path))
    control.stop()
