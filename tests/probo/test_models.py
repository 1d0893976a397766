from itertools import product

import numpy as np
import pytest
import torch
from pyro import poutine
from pyro.distributions import Normal
from scipy import special, stats

from nni_nads import NadsError
from nni_nads.probo import (
    Basin,
    Data,
    Denoising,
    Ensemble,
    GaussianProcess,
    Parametric,
    Switching,
    Warp,
)
from nni_nads.probo.models import basin, smc
from nni_nads.probo.models.denoising import gibbs_sweep
from nni_nads.probo.space import Space

X = np.linspace(0, 1, 24)
BETWEEN = np.array([0.1, 0.3, 0.5, 0.7, 0.9])


class Believes:
    """Draws Normal(mean, deviation) everywhere but at x = 0, where it knows that y is 0."""

    def __init__(self, mean, deviation):
        self.mean, self.deviation = mean, deviation

    def inf(self, data, seed):
        return self

    def post(self, draws, seed):
        return {"level": np.random.default_rng(seed).normal(self.mean, self.deviation, draws)}

    def gen(self, x, z, seed):
        return z["level"][:, None] * (x["x"] > 0)


def test_switching_learns_where_runs_fail_and_is_not_bent_by_the_cliff(observed, on_line, draws):
    data = observed(X, np.where(X < 0.6, -X, np.nan))
    y = draws(Switching().inf(data, 0), on_line([0.2, 0.55, 0.9]))
    failures = np.isnan(y).mean(axis=0)
    assert failures[0] < 0.05 and failures[2] > 0.95
    np.testing.assert_allclose(np.nanmean(y[:, :2], axis=0), [-0.2, -0.55], atol=0.002)


def test_each_state_has_its_own_model(observed, on_line, draws):
    states = np.select([X < 0.35, X < 0.7], ["ok", "timeout"], "failed")
    data = observed(X, np.select([X < 0.35, X < 0.7], [X, 100.0], np.nan), states)
    model = Switching(states={"timeout": Believes(7.0, 0.0)})
    y = draws(model.inf(data, 0), on_line([0.15, 0.52, 0.9]))
    assert np.isclose(y[:, 0], 0.15, atol=0.01).mean() > 0.85
    assert (y[:, 1] == 7).mean() > 0.85
    assert np.isnan(y[:, 2]).mean() > 0.85


@pytest.mark.parametrize("size", [3.0, 1e9])
def test_denoising_sees_through_a_third_of_garbage(size, observed, on_line, draws):
    rng = np.random.default_rng(0)
    y = np.sin(5 * X)
    y[1::3] = rng.uniform(-3, 3, 8)
    y[4] = -size

    def error(model):
        mean = draws(model.inf(observed(X, y), 0), on_line(BETWEEN)).mean(axis=0)
        return np.abs(mean - np.sin(5 * BETWEEN)).max()

    assert error(Denoising()) < 0.05
    assert error(GaussianProcess()) > 0.3


def test_gibbs_sampling_agrees_with_enumeration():
    x, y = np.linspace(0, 1, 5), np.array([0.1, 0.3, 1.4, 0.2, -0.9])
    covariance, noise = np.exp(-((x[:, None] - x) ** 2) / 0.5), 0.05
    garbage = stats.cauchy.logpdf(y)

    labellings = np.array(list(product([False, True], repeat=5)))
    log_weights = []
    for sound in labellings:
        k = sound.sum()
        weight = garbage[~sound].sum() + special.betaln(5 - k + 0.8, k + 3.2)
        if k:
            marginal = covariance[np.ix_(sound, sound)] + noise * np.eye(k)
            weight += stats.multivariate_normal(cov=marginal).logpdf(y[sound])
        log_weights.append(weight)

    rng, chain = np.random.default_rng(0), [np.ones(5, bool)]
    for _ in range(5000):
        chain.append(gibbs_sweep(covariance, noise, y, garbage, chain[-1], 0.2, rng))
    truth = special.softmax(log_weights) @ labellings
    np.testing.assert_allclose(np.mean(chain, axis=0), truth, atol=0.04)


@pytest.mark.parametrize("inference", ["smc", "svi"])
def test_basin_finds_the_bottom_and_both_slopes(inference, observed, on_line, draws):
    y = 50 + 40 * np.maximum(0.7 - X, 0) + 15 * np.maximum(X - 0.7, 0)
    posterior = Basin(inference=inference).inf(observed(X, y), 0)
    grid = np.linspace(0, 1, 51)
    mean = draws(posterior, on_line(grid), 256).mean(axis=0)
    assert grid[mean.argmin()] == pytest.approx(0.7, abs=0.07)
    np.testing.assert_allclose(mean[[0, 20, 50]], [78, 62, 54.5], atol=1.5)


def test_the_basins_fast_likelihood_is_that_of_its_pyro_program():
    rng = np.random.default_rng(0)
    u, y, z = rng.random((6, 2)), rng.normal(size=6), rng.normal(size=(4, 8))
    truth = []
    for one in torch.tensor(z):
        program = poutine.trace(poutine.condition(basin.program, {"z": one}))
        site = program.get_trace(torch.tensor(u), torch.tensor(y)).nodes["y"]
        truth.append(site["fn"].log_prob(site["value"]).item())
    np.testing.assert_allclose(np.diff(basin.fast_log_likelihood(u, y, z)), np.diff(truth))


def test_smc_agrees_with_quadrature_on_two_unequal_peaks():
    def log_likelihood(z):
        return -(((z[..., 0] - 0.3) ** 2 - 1) ** 2) / 0.02 - (z[..., 1] - z[..., 0]) ** 2 / 0.1

    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 400)] * 2), axis=-1).reshape(-1, 2)
    weights = special.softmax(log_likelihood(grid) - (grid**2).sum(axis=1) / 2)
    z = np.concatenate([smc.sample(log_likelihood, 2, seed) for seed in range(8)])
    np.testing.assert_allclose(z.mean(axis=0), weights @ grid, atol=0.06)
    np.testing.assert_allclose(np.cov(z.T), np.cov(grid.T, aweights=weights), atol=0.08)


def test_parametric_extrapolates_its_shape(observed, on_line, draws):
    model = Parametric(lambda x, a: a * x["x"] ** 2, {"a": Normal(0.0, 5.0)}, inference="svi")
    y = draws(model.inf(observed(X / 2, 3 * (X / 2) ** 2), 0), on_line([1.0]))
    assert y.mean() == pytest.approx(3, abs=0.15)


def test_warp_carries_one_task_over_to_another(line, draws):
    space = Space(line | {"task": {"_type": "choice", "_value": ["old", "new"]}})

    def truth(x, task):
        return np.sin(9 * x) if task == "old" else 4 + 2 * np.sin(9 * (x - 0.08))

    def points(pairs):
        return space.encode({"x": x, "task": task} for x, task in pairs)

    seen = [(x, "old") for x in X] + [(x, "new") for x in (0.1, 0.22, 0.34, 0.46, 0.58)]
    data = Data(points(seen), np.array([truth(*p) for p in seen]), np.full(len(seen), "ok"))
    unseen = np.array([0.75, 0.85, 0.95])

    def error(model):
        mean = draws(model.inf(data, 0), points((x, "new") for x in unseen)).mean(axis=0)
        return np.abs(mean - truth(unseen, "new")).max()

    assert error(Warp("task")) < 0.3
    assert error(GaussianProcess()) > 1


def test_an_ensemble_of_normals_is_their_product(observed, on_line, draws):
    model = Ensemble([Believes(1.0, 1.0), Believes(6.0, 2.0)])
    fits = [model.inf(observed([0.0], [0.0]), seed) for seed in range(20)]
    y = np.concatenate([draws(fit, on_line([0.5])) for fit in fits])
    variance = 1 / (1 / 1 + 1 / 4)
    assert y.mean() == pytest.approx(variance * (1 / 1 + 6 / 4), abs=0.1)
    assert y.var() == pytest.approx(variance, rel=0.06)


def test_an_ensemble_ignores_an_expert_that_is_sure_and_wrong(observed, on_line, draws):
    model = Ensemble([Believes(5.0, 1e-6), "gp"])
    y = draws(model.inf(observed(X, np.sin(5 * X)), 0), on_line(BETWEEN))
    np.testing.assert_allclose(y.mean(axis=0), np.sin(5 * BETWEEN), atol=0.01)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Denoising(contamination=1), "between 0 and 1"),
        (lambda: Ensemble(["gp"]), "two models or more"),
        (lambda: Basin(inference="hmc"), '"nuts" or "svi"'),
        (lambda: Parametric(max, {}, samples=0), "positive"),
        (lambda: Parametric(max, {"a": 1.0}), "prior of 'a'"),
        (lambda: Switching("gq"), "Unknown model 'gq'"),
    ],
)
def test_bad_arguments_are_refused(make, cause):
    with pytest.raises(NadsError, match=cause):
        make()
