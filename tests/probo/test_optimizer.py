import math
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nni_nads import NadsError
from nni_nads.probo import Optimizer, ProBOTuner, Switching, Warp, minimize

MIXED = {
    "rate": {"_type": "loguniform", "_value": [1e-5, 1]},
    "layers": {"_type": "randint", "_value": [1, 9]},
    "unit": {"_type": "choice", "_value": ["relu", "tanh", "gelu"]},
}


def mixed(p):
    return (math.log10(p["rate"]) + 3) ** 2 + (p["layers"] - 6) ** 2 / 4 + (p["unit"] != "gelu")


def parabola(p):
    return (p["x"] - 0.3) ** 2


def test_the_optimum_of_a_mixed_space_is_found():
    result = minimize(mixed, MIXED, evaluations=30, seed=0)
    assert result.best_value == mixed(result.best_parameters) < 0.001
    assert len(result.observations) == 30


@pytest.mark.parametrize("acquisition", ["ei", "pi", "lcb", "quantile", "ts"])
def test_every_acquisition_converges(acquisition, line):
    assert minimize(parabola, line, 14, acquisition=acquisition, seed=0).best_value < 1e-5


def test_maximising_is_minimising_the_negative_and_a_seed_repeats_it(line):
    low = minimize(parabola, line, 7, seed=1)
    high = minimize(lambda p: {"default": -parabola(p)}, line, 7, optimize_mode="maximize", seed=1)
    assert [o.parameters for o in low.observations] == [o.parameters for o in high.observations]
    assert (high.best_value, high.estimate) == (-low.best_value, -low.estimate)
    assert minimize(parabola, line, 1, seed=2).observations[0] != low.observations[0]


def test_a_finite_space_is_tried_once_and_ends():
    space = {"layers": {"_type": "randint", "_value": [1, 4]}, "unit": MIXED["unit"]}
    result = minimize(lambda p: mixed(p | {"rate": 1e-3}), space, 50, seed=0)
    assert len({str(o.parameters) for o in result.observations}) == len(result.observations) == 9
    assert result.best_parameters == {"layers": 3, "unit": "gelu"}


def test_concurrent_points_lie_apart(line):
    optimizer = Optimizer(line, seed=0)
    for x in (0.0, 0.35, 0.65, 1.0):
        optimizer.tell({"x": x}, math.sin(12 * x))
    assert np.diff(sorted(optimizer.ask()["x"] for _ in range(4))).min() > 0.02


def test_garbage_does_not_become_the_answer(line):
    optimizer = Optimizer(line, model="denoising", seed=0)
    for x in np.linspace(0, 1, 15):
        optimizer.tell({"x": x}, parabola({"x": x}))
    optimizer.tell({"x": 0.8}, -5.0)
    optimizer.tell({"x": 0.3}, -7.0)  # the right place, but not a value to report
    result = optimizer.result()
    assert result.best_value == parabola(result.best_parameters) < 0.001
    assert optimizer.ask()["x"] == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("model", ["gp", "switching"])
def test_only_the_exceptions_named_are_failed_runs(model, line):
    def crashes(p):
        if p["x"] > 0.6:
            raise MemoryError
        return parabola(p)

    result = minimize(crashes, line, 14, model=model, catch=MemoryError, seed=0)
    assert result.best_value < 1e-4
    assert 0 < sum(o.state == "failed" for o in result.observations) < 5
    with pytest.raises(MemoryError):
        minimize(crashes, line, 14, seed=0)


@pytest.mark.parametrize("model", ["gp", "switching", "denoising"])
@pytest.mark.parametrize("values", [[2.0] * 3, [None, math.inf, 2.0], [1e100, 2.0, 1e99]])
def test_degenerate_results_break_no_model(model, values, line):
    optimizer = Optimizer(line, model=model, initial=1, seed=0)
    for value in values:
        optimizer.tell(optimizer.ask(), value)
    assert 0 <= optimizer.ask()["x"] <= 1
    assert optimizer.result().best_value in values


def test_a_context_is_kept_and_has_its_own_answer(line):
    space = line | {"task": {"_type": "choice", "_value": ["a", "b"]}}
    optimizer, best = Optimizer(space, model=Warp("task"), seed=0), {"a": 0.3, "b": 0.45}
    for task in "ab" * 7:
        p = optimizer.ask({"task": task})
        assert p["task"] == task
        optimizer.tell(p, (p["x"] - best[task]) ** 2 + (task == "b"))
    for task, x in best.items():
        found = optimizer.result({"task": task}).best_parameters
        assert found == {"x": pytest.approx(x, abs=0.03), "task": task}


def test_tensorboard_gets_curves_and_pictures(tmp_path):
    result = minimize(mixed, MIXED, 6, initial=3, log_dir=tmp_path, seed=0)
    events = EventAccumulator(str(tmp_path)).Reload()
    best = np.minimum.accumulate([o.value for o in result.observations])
    np.testing.assert_allclose([e.value for e in events.Scalars("probo/best value")], best, 1e-6)
    assert all(32 <= e.value < 1024 for e in events.Scalars("probo/calls of gen per candidate"))
    assert [e.step for e in events.Scalars("probo/acquisition")] == [3, 4, 5]
    assert sorted(events.Tags()["images"]) == [f"posterior/{name}" for name in sorted(MIXED)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"acquisition": "ucb"}, "acquisition must be one of ei"),
        ({"optimize_mode": "max"}, "minimize, maximize"),
        ({"fidelities": [100, 10]}, "must rise"),
        ({"initial": 0}, "initial"),
        ({"seed": -1}, "seed"),
        ({"evaluations": 0}, "evaluations"),
        ({"model": "nowhere.model"}, "Cannot import"),
        ({"model": 3}, "needs a method inf"),
        ({"model": lambda x, y: None}, "wrapped in PyroModel"),
        ({"model": Switching(Warp("tsak"))}, "No parameter is called 'tsak'"),
    ],
)
def test_bad_options_are_refused_before_any_evaluation(options, cause, line):
    with pytest.raises(NadsError, match=cause):
        minimize(pytest.fail, line, **options)


@pytest.mark.parametrize(
    ("parameters", "metric", "cause"),
    [
        ({"x": 2}, 0, "from 0 to 1"),
        ({}, 0, "missing"),
        ({"x": 0}, "low", "must be a number"),
        ({"x": 0}, {"loss": 1}, 'needs "default"'),
    ],
)
def test_a_bad_result_is_refused_and_not_recorded(parameters, metric, cause, line):
    optimizer = Optimizer(line)
    with pytest.raises(NadsError, match=cause):
        optimizer.tell(parameters, metric)
    with pytest.raises(NadsError, match="no result yet"):
        optimizer.result()


def test_the_tuner_imports_lightly_and_a_missing_extra_is_named():
    script = """
import sys
sys.modules["gpytorch"] = sys.modules["pyro"] = None
from nni_nads.probo import ProBOTuner, minimize
ProBOTuner()
assert "torch" not in sys.modules
minimize(print, {"x": {"_type": "uniform", "_value": [0, 1]}})
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.strip().endswith("needs gpytorch: run pip install 'nni-nads[probo]'")


def test_the_guide_runs_as_written(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "probo.md").read_text()
    script, model, config = re.findall(r"```(?:python|yaml)\n(.*?)```", guide, re.DOTALL)
    (tmp_path / "my_model.py").write_text(model)
    (tmp_path / "tune.py").write_text(script)
    monkeypatch.syspath_prepend(tmp_path)
    names = runpy.run_path(str(tmp_path / "tune.py"))
    assert names["result"].best_value == pytest.approx(0.3, abs=0.005)
    informed = minimize(names["train"], names["space"], 7, model="my_model.model", seed=0)
    assert informed.best_value == pytest.approx(0.3, abs=0.005)

    tuner = ProBOTuner(**yaml.safe_load(config)["tuner"]["classArgs"])
    tuner.update_search_space(names["space"])
    assert tuner.generate_parameters(0) == names["result"].observations[0].parameters


def test_the_posterior_predicts_unseen_points_with_the_metrics_own_sign():
    space = {"rate": {"_type": "loguniform", "_value": [1e-4, 1]}}
    optimizer = Optimizer(space, optimize_mode="maximize", seed=0)
    for rate in np.logspace(-4, -2, 9):
        optimizer.tell({"rate": rate}, 5 + np.sin(2 * np.log10(rate)))
    result = optimizer.result()
    between, beyond = result.posterior.sample([{"rate": 10**-2.9}, {"rate": 1.0}]).T
    assert between.mean() == pytest.approx(5 + np.sin(-5.8), abs=0.02)
    assert beyond.std() > 10 * between.std()
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("model", ["gp", "switching"])
def test_the_posterior_is_right_both_near_the_best_and_far_from_it(model):
    optimizer = Optimizer({"x": {"_type": "uniform", "_value": [-1, 1]}}, model=model, seed=0)
    for x in [-1, -0.6, -0.3, -0.02, -0.01, -0.003, 0.001, 0.004, 0.012, 0.03, 0.2, 0.5, 0.9]:
        optimizer.tell({"x": x}, abs(x) ** 1.5)
    x = np.array([-0.006, 0.7])
    medians = np.median(optimizer.result().posterior.sample({"x": at} for at in x), axis=0)
    assert medians == pytest.approx(np.abs(x) ** 1.5, rel=0.15)
