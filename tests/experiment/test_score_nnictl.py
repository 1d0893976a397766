from pathlib import Path

import pytest
import yaml

from nni_nads import NadsError
from nni_nads.experiment import score_trial
from nni_nads.experiment.score_tuner import Scoring


def test_shards_join_to_the_whole_under_the_papers_gpu_settings(
    nnictl, one_gpu, nads, digits_run, tmp_path
):
    paper = yaml.safe_load((Path(__file__).parents[2] / "experiments/nads-paper.yml").read_text())
    keys = {key: paper[key] for key in ("trialConcurrency", "trialGpuNumber", "trainingService")}
    nnictl.create("score.yml", keys, run=str(digits_run), out="../runs/#1 ü.csv", shards=3)
    assert nnictl.wait() == "DONE"
    assert sorted(t["task"] for t in nnictl.trials()) == ["1-of-3", "2-of-3", "3-of-3", "join"]
    assert "The scores are in" in nnictl.log("dispatcher")
    (out,) = (tmp_path / "runs").iterdir()
    assert out.read_bytes() == nads("score", digits_run, "digits")[1].encode()


def test_shards_of_changing_data_are_not_joined(digits_run, tmp_path):
    given = {"run": digits_run, "data": "digits@0-1", "out": "all.csv", "shards": 2}
    scoring = Scoring.parse(given, tmp_path)
    score_trial.score_shard(scoring.model_copy(update={"data": "digits@0"}), "1-of-2")
    score_trial.score_shard(scoring, "2-of-2")
    with pytest.raises(NadsError, match="different numbers"):
        score_trial.join(scoring)
