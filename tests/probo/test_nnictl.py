"""The tuner under NNI's real manager."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
import yaml

EXAMPLE = Path(__file__).parents[2] / "experiments" / "probo.yml"

TRIAL = """
import nni

parameters, number = nni.get_next_parameter(), nni.get_sequence_id()
with open(f"{number}.width", "w") as file:
    print(parameters["width"], file=file)
assert number != 0, "the first trial crashes"
nni.report_final_result(float("nan") if number == 1 else {"default": parameters["width"] + 0.5})
"""

MODEL = """
import json
from nni_nads.probo import Switching

class Logged(Switching):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def inf(self, data, seed):
        with open(self.log, "a") as file:
            print(json.dumps(sorted(zip(data.state, data.x["width"]))), file=file)
        return super().inf(data, seed)
"""


class Experiment:
    def __init__(self, folder):
        self.folder = folder
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"HOME": str(folder), "PATH": path}

    def nnictl(self, *arguments):
        command = [Path(sys.executable).with_name("nnictl"), *map(str, arguments)]
        with (self.folder / "nnictl.log").open("a") as log:  # the manager would hold a pipe open
            subprocess.run(command, env=self.environment, stdout=log, stderr=log, check=True)

    def launch(self, *arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.nnictl(*arguments, "--port", self.port)

    def create(self, trials, **class_args):
        config = yaml.safe_load(EXAMPLE.read_text())
        config |= {"trialCommand": "python trial.py", "trialCodeDirectory": "."}
        config |= {"maxTrialNumber": trials, "trialConcurrency": 3}
        config["tuner"] |= {"codeDirectory": ".", "classArgs": class_args}
        (self.folder / "config.yml").write_text(yaml.safe_dump(config))
        (self.folder / "trial.py").write_text(TRIAL)
        (self.folder / "mine.py").write_text(MODEL)
        self.launch("create", "--config", self.folder / "config.yml")
        self.id = self.rest("GET", "experiment")["id"]
        self.home = self.folder / "nni-experiments" / self.id

    def rest(self, method, route, **arguments):
        with requests.Session() as session:
            session.trust_env = False
            url = f"http://127.0.0.1:{self.port}/api/v1/nni/{route}"
            response = session.request(method, url, timeout=30, **arguments)
        response.raise_for_status()
        return response.json() if response.text else None

    def wait_for(self, condition):
        for _ in range(600):
            if condition():
                return
            time.sleep(0.3)
        pytest.fail((self.home / "log" / "dispatcher.log").read_text())

    def status(self):
        return self.rest("GET", "check-status")["status"]

    def manager(self):
        manifest = json.loads((self.home.parent / ".experiment").read_text())
        return psutil.Process(manifest[self.id]["pid"])

    def listens_on_loopback(self):
        pid, sockets = self.manager().pid, psutil.net_connections()
        addresses = {own.laddr.ip for own in sockets if (own.pid, own.status) == (pid, "LISTEN")}
        return addresses - {"::1"} == {"127.0.0.1"}

    def stop(self):
        manager = self.manager()
        processes = [manager, *manager.children(recursive=True)]
        self.nnictl("stop", self.id)
        for straggler in psutil.wait_procs(processes, timeout=1)[1]:
            straggler.kill()


@pytest.fixture
def experiment(tmp_path):
    experiment = Experiment(tmp_path)
    yield experiment
    manager = experiment.manager()
    for process in [manager, *manager.children(recursive=True)]:  # `nnictl stop` takes seconds
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_crashes_and_nan_reach_a_users_model_and_survive_a_resume(experiment, tmp_path):
    log = tmp_path / "seen.jsonl"
    experiment.create(3, model="mine.Logged", model_args={"log": str(log)}, initial=3, seed=0)
    experiment.wait_for(lambda: experiment.status() == "DONE")
    assert experiment.listens_on_loopback()
    jobs = sorted(experiment.rest("GET", "trial-jobs"), key=lambda job: job["sequenceId"])
    assert [job["status"] for job in jobs] == ["FAILED", "SUCCEEDED", "SUCCEEDED"]
    points = [json.loads(job["hyperParameters"][0])["parameters"] for job in jobs]
    assert len(set(map(str, points))) == 3
    pictures = experiment.home / "trials" / jobs[2]["trialJobId"] / "output" / "tensorboard"
    assert list(pictures.glob("probo/events.out.*"))

    imported = [{"parameter": points[2] | {"width": 5}, "value": 5.5}]
    experiment.rest("POST", "experiment/import-data", json=imported)
    experiment.stop()
    log.write_text("")
    experiment.launch("resume", experiment.id)
    assert experiment.listens_on_loopback()
    experiment.wait_for(lambda: log.read_text().endswith("\n"))
    widths = [int((tmp_path / f"{number}.width").read_text()) for number in range(3)]
    states = [["failed", widths[0]], ["failed", widths[1]], ["ok", widths[2]], ["ok", 5]]
    assert json.loads(log.read_text().splitlines()[0]) == sorted(states)


def test_a_wrong_setting_ends_in_an_error_and_not_a_hang(experiment):
    experiment.create(3, model="swiching")
    experiment.wait_for(lambda: experiment.status() == "ERROR")
    assert "Unknown model 'swiching'" in (experiment.home / "log" / "dispatcher.log").read_text()


@pytest.mark.parametrize("name", ["probo", "probo-nads"])
def test_shipped_experiments_pass_nnis_validation(name):
    from nni.experiment import ExperimentConfig

    ExperimentConfig.load(Path(__file__).parents[2] / "experiments" / f"{name}.yml").validate()
