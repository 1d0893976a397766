"""Which sockets listen. test_nnictl.py lists them for a whole run, its TensorBoard and a view."""

import atexit
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from nni.experiment import Experiment, ExperimentConfig
from nni.experiment.config import utils
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from nni_nads import NadsError
from nni_nads.experiment.launch import on_loopback
from nni_nads.training.loop import _LoopbackDDP

FOREIGN = {"trialCommand": "true", "tuner": {"name": "Random", "classArgs": {}}}
SUBCLASS = "from base import Base\nclass Tuner(Base): pass"
FROM_PYTHON = """
import sys
from nni.experiment import Experiment, ExperimentConfig, RunMode
import nni_nads

Experiment(ExperimentConfig.load(sys.argv[1])).start(int(sys.argv[-1]), run_mode=RunMode.Detach)
"""


def test_an_experiment_that_is_not_ours_listens_as_nni_has_it(nnictl, network):
    """The control: without the plugin's part, the listing shows an open port."""
    network.require_own()
    nnictl.create("probo.yml", FOREIGN)
    assert nnictl.exposed() == {nnictl.port}


def with_tuner(nnictl, source, **tuner):
    """A config that names nni_nads nowhere, beside the module `mine` with this `source`."""
    tuner = tuner or {"className": "mine.Tuner", "codeDirectory": "."}
    path = nnictl.config("probo.yml", {"trialCommand": "false", "tuner": tuner | {"classArgs": {}}})
    assert "nni_nads" not in path.read_text()
    path.with_name("mine.py").write_text(source)
    path.with_name("base.py").write_text("from nni_nads.probo import ProBOTuner as Base")
    return path


def test_a_subclass_of_our_tuner_stays_on_loopback_and_fails_as_ours(nnictl, network):
    network.require_own()
    config = with_tuner(nnictl, SUBCLASS)
    nnictl.start("create", "--config", config)
    assert nnictl.wait() == "DONE" and not nnictl.exposed()
    nnictl.stop()
    config.with_name("mine.py").unlink()
    nnictl.start("view", nnictl.id)
    assert nnictl.api("check-status") and not nnictl.exposed()
    nnictl.kill()
    status, printed = nnictl.start("create", "-c", with_tuner(nnictl, SUBCLASS), "--foreground")
    assert status == 1 and "every trial failed" in printed


def test_a_registered_subclass_stays_on_loopback(nnictl, network):
    network.require_own()
    config = with_tuner(nnictl, SUBCLASS, name="Mine")
    paths = [str(config.parent), nnictl.env.get("PYTHONPATH")]
    nnictl.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    (meta := nnictl.home / "meta.yml").write_text(
        "{algoType: tuner, builtinName: Mine, className: mine.Tuner}"
    )
    subprocess.run(["nnictl", "algo", "register", "--meta", meta], env=nnictl.env, check=True)
    nnictl.start("create", "--config", config)
    assert nnictl.wait() == "DONE" and not nnictl.exposed()


@pytest.mark.parametrize(
    ("source", "is_ours"),
    [
        ("def Tuner():\n    from nni_nads.probo import ProBOTuner\n    return ProBOTuner()", True),
        ("from nni.algorithms.hpo.random_tuner import RandomTuner as Tuner", False),
    ],
    ids=["late import", "control"],
)
def test_a_users_tuner_is_closed_only_if_it_uses_ours(source, is_ours, nnictl, network):
    network.require_own()
    nnictl.start("create", "--config", with_tuner(nnictl, source))
    assert nnictl.api("check-status")
    assert nnictl.exposed() == (set() if is_ours else {nnictl.port})


def test_the_managers_address_opens_the_port(nnictl, network):
    network.require_own()
    nnictl.create("nads.yml", {"trialCommand": "true", "nniManagerIp": "192.0.2.10"})
    assert nnictl.exposed() == {nnictl.port}


def test_from_python_with_spaces_in_paths_and_the_users_node_options(nnictl, tmp_path):
    (venv := tmp_path / "my venv").symlink_to(sys.prefix)
    (tmp_path / "own.cjs").write_text("console.log('own', process.env.NODE_OPTIONS)")
    nnictl.env["NODE_OPTIONS"] = options = f"--require {tmp_path}/own.cjs"
    config = nnictl.config("probo.yml", FOREIGN)
    nnictl.start("-c", FROM_PYTHON, config, program=venv / "bin" / Path(sys.executable).name)
    assert nnictl.wait() == "DONE"
    assert not nnictl.exposed()
    assert f"own {options}\n" in nnictl.log("nnictl_stdout")
    assert "Tensorboard may not installed" not in nnictl.log()


def test_other_machines_need_the_managers_address(nnictl, monkeypatch):
    monkeypatch.setattr(utils, "get_ipv4_address", lambda: "192.0.2.10")  # for NNI's warning
    machine = {"host": "192.0.2.11", "user": "nads", "sshKeyFile": __file__}
    service = {"platform": "remote", "machineList": [machine]}
    config = ExperimentConfig.load(nnictl.config("nads.yml", {"trainingService": service}))
    with pytest.raises(NadsError, match="Set nniManagerIp"), on_loopback(Experiment(config), 8080):
        pass


def test_other_programs_import_only_the_hook():
    code = "import sys; print([name for name in sys.modules if name.startswith(('nni', '_nni'))])"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "['_nni_nads_hook']\n"
    )


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "control"])
def test_ddp_listens_on_loopback(ours, network, tmp_path, monkeypatch):
    network.require_own()
    monkeypatch.setattr(atexit, "register", lambda *_: None)
    strategy = _LoopbackDDP(tmp_path / "ranks") if ours else DDPStrategy()
    Trainer(accelerator="cpu", devices=1, strategy=strategy, logger=False)
    before = dict(os.environ)
    try:
        strategy.setup_distributed()
        assert bool(network.exposed(psutil.Process())) != ours
    finally:
        torch.distributed.destroy_process_group()
        os.environ.clear()
        os.environ.update(before)
