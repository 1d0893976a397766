import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
import yaml
from nni.experiment import ExperimentConfig

from nni_nads import Detector
from nni_nads.data.reader import open_data
from nni_nads.run.folder import Run
from nni_nads.settings import Settings

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def final(trial):
    return json.loads(json.loads(trial["finalMetricData"][0]["data"]))


def test_the_main_job(nnictl, tiny, tmp_path):
    nnictl.run_module = "python -m"  # as shipped
    np.save(
        tmp_path / "normal.npy", open_data("digits:train@0-4").read(range(700), (1, 8, 8)).values
    )
    nnictl.create(
        "nads.yml",
        **tiny | {"levels": 2, "member_steps": 150},
        **{"batch_size": 16, "learning_rate": 0.01, "arc_learning_rate": 0.03},  # the defaults
        data="../normal.npy",
        out="../runs/#1 ü",
    )
    assert nnictl.wait() == "DONE"

    search, *members, assembly = trials = nnictl.trials()
    assert [search["task"], assembly["task"]] == ["search", "assemble"]
    assert {trial["status"] for trial in trials} == {"SUCCEEDED"}
    assert members[1]["startTime"] < members[0]["endTime"]  # side by side
    assert [trial["peers"] for trial in trials] == [1, 2, 2, 1]
    for member in members:  # each ran the task that it is filed under
        done = json.loads((tmp_path / "runs/#1 ü" / member["task"] / "done.json").read_text())
        assert final(member) == pytest.approx(done | {"default": -done["held_out_bits_per_dim"]})
        trained = json.loads((tmp_path / "runs/#1 ü" / member["task"] / "pixels.json").read_text())
        assert member["architecture"] == {"pixels": trained["member"]["architecture"]}
    reports = nnictl.api(f"metric-data/{search['trialJobId']}")
    assert [report["type"] for report in reports] == ["PERIODICAL", "PERIODICAL", "FINAL"]

    run = tmp_path / "runs/#1 ü"
    stored = json.loads((run / "metrics.json").read_text())
    auroc = stored["outliers"]["digits:test@5-9"]["default"]["auroc"]
    assert final(assembly)["auroc_default"] == auroc > 0.75
    # All trials share one scale, on which the members lie around their mean and above the search.
    searched, *trained, assembled = (final(trial)["default"] for trial in trials)
    assert assembled == -stored["views"]["pixels"]["bits_per_dim"]
    assert searched < assembled == pytest.approx(np.mean(trained), abs=0.05)
    assert "AUROC of default   AUROC of waic" in nnictl.log("dispatcher")
    flags = Detector.load(run).predict("digits:test") == -1
    is_normal = open_data("digits:test").labels < 5
    assert flags[is_normal].mean() < 0.15 < flags[~is_normal].mean()
    assert f"The detector is in {run / 'detector'}" in nnictl.log("dispatcher")

    with Run.open(run).claimed():  # the tuner, which still runs, has let go of the folder
        pass

    board = nnictl.api("tensorboard", "POST", json={"trials": search["trialJobId"]})  # the button

    def shows_the_search():
        try:
            return (
                "search/pixels" in requests.get(f"http://127.0.0.1:{board['port']}/data/runs").text
            )
        except requests.ConnectionError:
            return False

    nnictl.until(shows_the_search)
    assert not nnictl.exposed()
    if any(interface.address == "::1" for interface in psutil.net_if_addrs().get("lo", [])):
        assert "search/pixels" in requests.get(f"http://[::1]:{board['port']}/data/runs").text
        assert "DONE" in requests.get(f"http://[::1]:{nnictl.port}/api/v1/nni/check-status").text


def test_the_inspection_of_photos(nnictl, tiny, toy_backbone, tmp_path):
    nnictl.create("defects.yml", **tiny | {"members": 1}, features=toy_backbone, smallest_defect=9)
    assert nnictl.wait() == "DONE"
    assert [trial["task"] for trial in nnictl.trials()] == ["search", "member-0", "assemble"]
    assert Detector.load(tmp_path / "runs/defects").ensemble_.spec.inspection.smallest_defect <= 9


def test_darts_is_stopped_and_resumed(nnictl, tiny, tmp_path):
    # The member must outlast the two seconds that `nnictl stop` takes to start.
    nnictl.create("darts.yml", **tiny | {"members": 1, "member_steps": 1500})
    run = tmp_path / "runs/darts"
    nnictl.until((run / "member-0/pixels.ckpt").exists)
    nnictl.stop()
    assert "cannot schedule new futures" not in nnictl.log("nnictl_stderr")
    assert not (run / "member-0/done.json").exists()
    searched = (run / "search/pixels.json").stat().st_mtime_ns
    assert nnictl.start("resume", nnictl.id, "--foreground") == (0, "")
    assert re.search(r"member-0 +done after \d+ s +\d\.\d+ bits per dimension", nnictl.printed)
    assert nnictl.printed.splitlines()[-1].startswith("The detector is in")
    assert "NNIManager" not in nnictl.printed
    assert (run / "search/pixels.json").stat().st_mtime_ns == searched
    assert Detector.load(run).get_params()["strategy"] == "darts"
    nnictl.start("view", nnictl.id)
    assert nnictl.api("check-status")["status"] == "VIEWED"
    rows = [(trial["task"], trial["status"]) for trial in nnictl.trials()]
    assert rows == [(task, "SUCCEEDED") for task in ("search", "member-0", "assemble")]
    assert not nnictl.exposed()


def test_a_failed_stage_is_tried_twice_and_ends_the_experiment(nnictl, tiny):
    status, cause = nnictl.foreground("nads.yml", **tiny, learning_rate=1e4)
    assert status == 1
    assert cause.startswith("The experiment failed: search failed twice: The loss turned")
    assert nnictl.log().count("to FAILED") == nnictl.log().count("submitTrialJob") == 2


def test_running_out_of_time_is_a_failure(nnictl):
    keys = {"trialCommand": "sleep 2", "maxExperimentDuration": "0.5s"}
    status, cause = nnictl.foreground("nads.yml", keys)
    assert status == 1
    assert "maxExperimentDuration ran out" in cause


def test_an_experiment_whose_trials_all_fail_is_a_failure(nnictl):
    keys = {
        "trialCommand": "python -m nni_nads.nowhere",
        "tuner": {"name": "Random", "classArgs": {}},
    }
    status, cause = nnictl.foreground("probo.yml", keys)
    assert status == 1
    assert "every trial failed" in cause
    assert "No module named nni_nads.nowhere" in cause


@pytest.mark.parametrize(
    ("class_args", "message"),
    [({"memebers": 2}, "Did you mean 'members'?"), ({"data": "nowhere"}, "data set 'nowhere'")],
)
def test_bad_settings_end_the_experiment_at_once(nnictl, class_args, message):
    status, cause = nnictl.foreground("nads.yml", **class_args)
    assert status == 1
    assert message in cause


def test_a_tuner_that_is_slow_to_start_is_waited_for_and_its_error_is_told(nnictl, tmp_path):
    (tmp_path / "slow.py").write_text("import time; time.sleep(10.5); raise OSError('my fault')")
    tuner = {"className": "slow.Tuner", "codeDirectory": str(tmp_path), "classArgs": {}}
    status, cause = nnictl.foreground("nads.yml", {"tuner": tuner})
    assert status == 1
    assert "the tuner did not start" in cause and cause.endswith("OSError: my fault")


def test_the_tuners_import_no_torch():
    tuners = "NadsTuner, ScoreTuner, CompareTuner"
    code = f"import sys; from nni_nads import {tuners}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["nads", "defects", "darts", "nads-paper", "nads-remote"])
def test_shipped_experiments_are_valid(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/id_rsa").touch()
    config = ExperimentConfig.load(EXPERIMENTS / f"{name}.yml")
    config.validate()
    arguments = yaml.safe_load((EXPERIMENTS / f"{name}.yml").read_text())["tuner"]["classArgs"]
    assert Settings.parse(arguments).data
