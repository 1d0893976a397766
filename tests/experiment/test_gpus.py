"""The real manager and its scheduler, on a machine whose NVML shows idle GPUs."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from nni.tools.nni_manager_scripts import collect_gpu_info

from nni_nads import NadsError
from nni_nads.experiment.gpus import check_local_gpus

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture
def machine(monkeypatch):
    def have(count, busy=()):
        processes = [SimpleNamespace(gpu_index=index) for index in busy]
        found = SimpleNamespace(gpu_number=count, processes=processes)
        monkeypatch.setattr(collect_gpu_info, "collect", lambda detail: found)

    return have


def test_a_config_that_would_freeze_ends_with_its_remedy(nnictl, one_gpu):
    service = {"platform": "local", "useActiveGpu": False}
    nnictl.create("nads.yml", {"trialGpuNumber": 1, "trainingService": service})
    assert nnictl.wait() == "ERROR"
    assert "set maxTrialNumberPerGpu: 2" in nnictl.log("dispatcher")


@pytest.mark.parametrize("count", [1, 2, 8])
def test_every_shipped_file_fits_any_machine_with_a_gpu(count, machine):
    machine(count, busy=[0])
    for path in EXPERIMENTS.rglob("*.yml"):
        check_local_gpus(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("count", "asked", "at_once", "service", "fits"),
    [
        (2, 1, 2, {"useActiveGpu": True}, True),
        (2, 1, 3, {"useActiveGpu": True}, False),
        (2, 1, 2, {}, False),  # one is busy
        (2, 2, 1, {"useActiveGpu": True}, False),  # all of them
        (5, 2, 2, {}, True),
        (4, 1, 3, {"gpuIndices": [1, 2]}, False),
        (1, 1, 5, {"useActiveGpu": True, "maxTrialNumberPerGpu": 5}, True),
        (1, 1, 6, {"useActiveGpu": True, "maxTrialNumberPerGpu": 5}, False),
    ],
)
def test_the_schedulers_rules(count, asked, at_once, service, fits, machine):
    machine(count, busy=[0])
    config = {"trialGpuNumber": asked, "trialConcurrency": at_once, "trainingService": service}
    try:
        check_local_gpus(config)
    except NadsError:
        assert not fits
    else:
        assert fits
