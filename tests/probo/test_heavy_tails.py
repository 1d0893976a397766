import numpy as np
import pytest
import torch
from scipy import stats

from nni_nads.probo import GaussianProcess, Optimizer, minimize
from nni_nads.probo.models.prior import FastPrior
from nni_nads.probo.models.regression import regress
from nni_nads.probo.models.tails import censored_log_score, compress

X = np.linspace(0, 1, 21)


class Backwards:
    """A wrong model, and a vague one: it believes that the objective falls along x."""

    def inf(self, data, seed):
        self.spread = np.nanmax(data.y)
        return self

    def post(self, draws, seed):
        return {"level": np.random.default_rng(seed).normal(0, self.spread, draws)}

    def gen(self, x, z, seed):
        return z["level"][:, None] - self.spread * x["x"]


def told(line, y, **options):
    optimizer = Optimizer(line, seed=0, **options)
    for x, value in zip(X, y, strict=True):
        optimizer.tell({"x": x}, value)
    return optimizer


@pytest.mark.parametrize("cliff", [1e3, 1e17, 1e300])
@pytest.mark.parametrize("edge", [0.22, 0.8])
def test_a_cliff_of_any_height_and_width_leaves_the_valley_in_view(
    cliff, edge, observed, on_line, draws
):
    y = np.where(edge > X, (X - 0.1) ** 2, cliff * (1 + X) / 2)
    between = np.array([0.075, 0.125, 0.9])
    mean = draws(GaussianProcess().inf(observed(X, y), 0), on_line(between)).mean(axis=0)
    np.testing.assert_allclose(mean[:2], 0.025**2, atol=5e-4)
    assert mean[2] > 0.01


def test_a_smooth_steep_function_is_not_compressed(observed, on_line, draws):
    posterior = GaussianProcess().inf(observed(X, np.exp(5 * X)), 0)
    assert draws(posterior, on_line([0.925])).mean() == pytest.approx(np.exp(4.625), rel=0.01)


def test_compression_keeps_the_good_values_and_the_order_of_the_rest():
    y = np.array([-1.0, 0.3, 1.0, 3.0, 19.0, 1e300])
    np.testing.assert_allclose(compress(y, knee=1.0), [-1, 0.3, 1, 2, 2.8, 3])


def test_the_censored_score_is_the_likelihood_of_censored_data():
    y, mean, deviation = np.array([0.0, 1e9]), np.array([0.0, 1.0]), np.array([2.0, 3.0])
    truth = stats.norm.pdf(0, scale=2) * 0.5
    assert censored_log_score(y, mean, deviation, threshold=1.0) == pytest.approx(np.log(truth))


def test_leave_one_out_agrees_with_leaving_each_out(on_line):
    y = 5 + 3 * np.sin(5 * X) + np.random.default_rng(0).normal(0, 0.3, len(X))
    fit = regress(FastPrior(1), on_line(X), y, 0)
    with torch.no_grad():
        kernel = fit.prior.covariance(fit.x, fit.x) + torch.diag(fit.prior.noise(fit.x))
    covariance, level = y.var() * kernel.numpy(), y.mean() + y.std() * fit.prior.constant.item()
    for i, (mean, deviation) in enumerate(zip(*fit.leave_one_out(), strict=True)):
        rest = np.arange(len(y)) != i
        weights = np.linalg.solve(covariance[np.ix_(rest, rest)], covariance[rest, i])
        assert mean == pytest.approx(level + weights @ (y[rest] - level))
        assert deviation**2 == pytest.approx(covariance[i, i] - weights @ covariance[rest, i])


@pytest.mark.parametrize("acquisition", ["ei", "lcb"])
@pytest.mark.parametrize(("mode", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_search_converges_beside_runs_that_diverge(mode, sign, acquisition):
    def loss(p):  # gradient descent on w^2, which one step solves at a rate of 1/2
        return sign * ((1 - 2 * p["rate"]) ** 2 if p["rate"] < 1 else (2 * p["rate"]) ** 40)

    space = {"rate": {"_type": "uniform", "_value": [0, 2]}}
    result = minimize(loss, space, 16, optimize_mode=mode, acquisition=acquisition, seed=0)
    assert max(abs(seen.value) for seen in result.observations) > 1e15
    assert abs(result.best_value) < 1e-4 and abs(result.estimate) < 1e-3


@pytest.mark.parametrize("model", ["gp", "switching", "denoising", "basin", Backwards()])
def test_no_model_answers_with_a_run_that_diverged(model, line):
    y = np.where(X < 0.6, (X - 0.3) ** 2, 1e17 * X)
    assert told(line, y, model=model).result().best_value <= np.sort(y)[5]


def test_a_narrow_dip_is_the_answer_unless_garbage_is_expected(line):
    y = (X - 0.3) ** 2
    y[17] = -0.5
    assert told(line, y).result().best_value == -0.5
    assert told(line, y, model="denoising").result().best_value == pytest.approx(0)


def test_a_lucky_value_is_still_not_the_answer(line):
    y = (X - 0.5) ** 2 + 0.02 * (-1) ** np.arange(len(X))
    y[6] = -0.025
    assert told(line, y).result().best_parameters["x"] == pytest.approx(0.5, abs=0.06)
