"""The tuner's callbacks, called in the orders in which NNI's two threads can call them."""

import math

import pytest

from nni_nads.probo import GaussianProcess, ProBOTuner


class Spy:
    def inf(self, data, seed):
        self.data = data
        return GaussianProcess().inf(data, seed)

    def saw(self):
        return sorted(
            (str(state), str(y)) for state, y in zip(self.data.state, self.data.y, strict=True)
        )


@pytest.fixture
def spy():
    return Spy()


@pytest.fixture
def start(spy, line):
    def make(**options):
        tuner = ProBOTuner(model=spy, initial=1, seed=0, **options)
        tuner.update_search_space(line)
        return tuner

    return make


def test_every_kind_of_ending_reaches_the_model(start, spy, warnings_logged):
    tuner = start(optimize_mode="maximize")
    points = tuner.generate_multiple_parameters(list(range(6)))
    assert len({p["x"] for p in points}) == 6
    metrics = [{"default": 1.0, "loss": 9}, math.nan, "text", {"default": 2, "state": "slow"}]
    for trial, metric in enumerate(metrics):
        tuner.receive_trial_result(trial, points[trial], metric)
        tuner.trial_end(trial, True)
    tuner.trial_end(4, False)
    tuner.trial_end(5, False)
    tuner.receive_trial_result(5, points[5], 3.0)  # the metric comes after the news of the end
    tuner.generate_parameters(6)
    assert spy.saw() == [*[("failed", "nan")] * 3, ("ok", "-1.0"), ("ok", "-3.0"), ("slow", "-2.0")]
    assert (
        warnings_logged.pop() == "A trial counts as failed. A metric must be a number, not 'text'."
    )


def test_a_crash_filed_under_a_neighbour_lands_on_the_right_point(start, spy):
    tuner = start()
    points = tuner.generate_multiple_parameters([0, 1, 2])
    tuner.trial_end(0, False)  # this trial had run points[1]
    tuner.receive_trial_result(0, points[0], 1.0)
    tuner.trial_end(1, True)
    tuner.trial_end(2, True)  # and this one's metric is still on its way
    tuner.generate_parameters(3)
    seen = dict(zip(spy.data.x["x"], spy.data.state, strict=True))
    assert seen == {points[0]["x"]: "ok", points[1]["x"]: "failed"}


def test_imported_trials_count_while_they_lie_in_the_space(start, spy, warnings_logged):
    tuner = start()
    tuner.import_data([{"parameter": {"x": x}, "value": x} for x in (0.25, 0.75, 1.5)])
    tuner.generate_parameters(0)
    assert spy.data.x["x"].tolist() == [0.25, 0.75]
    tuner.update_search_space({"x": {"_type": "uniform", "_value": [0, 2]}})
    tuner.generate_parameters(1)
    assert spy.data.x["x"].tolist() == [0.25, 0.75, 1.5]
    assert "left out" in warnings_logged.pop()


def test_a_resumed_tuner_goes_on_as_the_first_would_have(start, tmp_path, monkeypatch):
    monkeypatch.setenv("NNI_CHECKPOINT_DIRECTORY", str(tmp_path))
    first = start(log_dir=None)
    points = first.generate_multiple_parameters([0, 1, 2])
    first.receive_trial_result(0, points[0], 1.0, trial_job_id="abc")
    first.trial_end(1, False)
    resumed = start(log_dir=None)
    resumed.import_data([{"parameter": points[2], "value": 1.0, "trialJobId": "abc"}])
    assert resumed.generate_parameters(3) == first.generate_parameters(3)


def test_an_exhausted_space_gives_fewer_trials_than_asked():
    tuner = ProBOTuner(context={"b": 1})
    tuner.update_search_space({name: {"_type": "choice", "_value": [0, 1]} for name in "ab"})
    points = tuner.generate_multiple_parameters([0, 1, 2])
    assert sorted((p["a"], p["b"]) for p in points) == [(0, 1), (1, 1)]
