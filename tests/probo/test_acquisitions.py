import gpytorch
import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch.nn.utils import parameters_to_vector

from nni_nads.probo import GaussianProcess
from nni_nads.probo.acquisitions import ACQUISITIONS
from nni_nads.probo.models.prior import FastPrior, Prior
from nni_nads.probo.monte_carlo import MCAcquisition

X = np.array([0.05, 0.2, 0.45, 0.5, 0.9])
Y = 3 * np.sin(9 * X) + 10
GRID = np.linspace(0, 1, 101)
INCUMBENT = Y.min()


class ExactGP(gpytorch.models.ExactGP):
    """GPyTorch's own prediction under the hyperparameters that were fitted."""

    def __init__(self, fitted):
        noise = fitted.prior.noise(fitted.x).detach()
        with gpytorch.settings.min_fixed_noise(double_value=0.0):
            likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise)
        super().__init__(fitted.x, torch.tensor(fitted.scaler.transform(Y)), likelihood)
        self.fitted = fitted.prior

    def forward(self, x):
        covariance = self.fitted.kernel(x) * self.fitted.log_amplitude.exp() ** 2
        return gpytorch.distributions.MultivariateNormal(self.fitted.mean(x), covariance)


@pytest.fixture
def posterior(observed):
    return GaussianProcess().inf(observed(X, Y), seed=0)


@pytest.fixture
def exact(posterior):
    with torch.no_grad():
        prediction = ExactGP(posterior).eval()(torch.tensor(GRID)[:, None])
    scaler = posterior.scaler
    covariance = scaler.spread**2 * prediction.covariance_matrix.detach().numpy()
    return scaler.inverse(prediction.mean.numpy()), covariance


@pytest.fixture
def query(posterior, on_line):
    def make(name, fidelities, pending=(), seed=0, incumbent=INCUMBENT):
        return MCAcquisition(
            posterior,
            ACQUISITIONS[name],
            fidelities,
            incumbent=incumbent,
            failure=Y.max(),
            pending=on_line(pending),
            seed=seed,
        )

    return make


@pytest.mark.parametrize("name", ["ei", "pi", "lcb", "quantile"])
def test_monte_carlo_agrees_with_the_closed_form(name, query, exact, on_line):
    mean, deviation = exact[0], np.sqrt(exact[1].diagonal())
    gap = (INCUMBENT - mean) / deviation
    truth, tolerance = {
        "ei": (-deviation * (gap * norm.cdf(gap) + norm.pdf(gap)), 0.012 * deviation),
        "pi": (-norm.cdf(gap), 0.012),
        "lcb": (mean - 2 * deviation, 0.04 * deviation),
        "quantile": (mean + norm.ppf(0.05) * deviation, 0.05 * deviation),
    }[name]
    scores = query(name, [40_000])(on_line(GRID))
    if name in ("ei", "pi"):  # above zero, they only order the points at which no draw improves
        scores = np.minimum(scores, 0)
    assert (np.abs(scores - truth) < tolerance).all()


@pytest.mark.parametrize("name", ["ei", "pi"])
def test_the_likeliest_point_is_taken_where_no_draw_improves(name, query, exact, on_line):
    mean, deviation = exact[0], np.sqrt(exact[1].diagonal())
    far = (mean - 5 * deviation).min()
    scores = query(name, [32, 1024], incumbent=far)(on_line(GRID))
    deviations_away = (mean - far) / deviation
    assert deviations_away[scores.argmin()] < np.quantile(deviations_away, 0.1)


def test_thompson_sampling_draws_whole_functions_from_the_posterior(query, exact, on_line):
    functions = np.array([query("ts", [2], seed=seed)(on_line(GRID)) for seed in range(600)])
    truth = np.random.default_rng(0).multivariate_normal(*exact, size=20_000, method="eigh")
    np.testing.assert_allclose(functions.std(axis=0), truth.std(axis=0), rtol=0.15)

    def where_the_minimum_lies(f):
        return np.histogram(GRID[f.argmin(axis=1)], bins=5, range=(0, 1))[0] / len(f)

    ours, theirs = where_the_minimum_lies(functions), where_the_minimum_lies(truth)
    np.testing.assert_allclose(ours, theirs, atol=0.1)


def test_the_acquisition_is_a_fixed_function_of_x(query, on_line):
    score = query("ei", [64])
    one_by_one = [score(on_line([x]))[0] for x in GRID[::10]]
    np.testing.assert_allclose(score(on_line(GRID))[::10], one_by_one, atol=1e-9)


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_multi_fidelity_finds_as_good_a_point_with_a_third_of_the_calls(name, query, on_line):
    x, calls, losses = on_line(GRID), [], []
    for seed in range(10):
        fast = query(name, [32, 128, 1024], seed=seed)
        full = query(name, [1024], seed=seed)(x)
        losses.append((full[fast(x).argmin()] - full.min()) / np.ptp(full))
        calls.append(fast.gen_calls)
    assert np.mean(losses) < 0.01
    assert np.mean(calls) < 1024 * len(x) / 3


@pytest.mark.parametrize("name", ["ei", "pi", "lcb", "quantile"])
def test_a_pending_point_is_worth_nothing_more(name, query, on_line):
    first = query(name, [1024])(on_line(GRID)).argmin()
    scores = query(name, [1024], pending=[GRID[first]])(on_line(GRID))
    assert abs(scores.argmin() - first) > 1


def test_the_closed_form_gradient_agrees_with_gpytorch():
    rng = np.random.default_rng(0)
    x, y, known = (torch.tensor(rng.random(shape)) for shape in [(20, 3), 20, 20])
    for known_noise in (0.0, known):
        vector = parameters_to_vector(Prior(3).parameters()).detach().numpy() + rng.normal(size=6)
        loss, gradient = Prior(3).objective(x, y, known_noise)(vector)
        fast_loss, fast_gradient = FastPrior(3).objective(x, y, known_noise)(vector)
        assert fast_loss == pytest.approx(loss)
        np.testing.assert_allclose(fast_gradient, gradient, rtol=1e-6)
