import pytest

from nni_nads import NadsError
from nni_nads.experiment import score_trial
from nni_nads.experiment.score_tuner import Scoring


def test_shards_as_trials_join_to_the_whole(nnictl, nads, digits_run, tmp_path):
    nnictl.create("score.yml", run=str(digits_run), out="../runs/#1 ü.csv")
    assert nnictl.wait() == "DONE"
    assert sorted(trial["task"] for trial in nnictl.trials()) == ["1-of-2", "2-of-2", "join"]
    (out,) = (tmp_path / "runs").iterdir()
    assert out.read_bytes() == nads("score", digits_run, "digits")[1].encode()


def test_shards_of_changing_data_are_not_joined(digits_run, tmp_path):
    given = {"run": digits_run, "data": "digits@0-1", "out": "all.csv", "shards": 2}
    scoring = Scoring.parse(given, tmp_path)
    score_trial.score_shard(scoring.model_copy(update={"data": "digits@0"}), "1-of-2")
    score_trial.score_shard(scoring, "2-of-2")
    with pytest.raises(NadsError, match="different numbers"):
        score_trial.join(scoring)
