"""One Bayesian linear regression, in two languages and by hand, against its conjugate posterior."""

import numpy as np
import numpyro
import pyro
import pytest
import torch

from nni_nads import NadsError
from nni_nads.probo import NumPyroModel, PyroModel, ScalarModel, minimize

X = np.linspace(0, 1, 8)
Y = 1 - 2 * X + np.random.default_rng(0).normal(0, 0.5, 8)
AT = np.array([0.0, 0.5, 1.0])


def in_pyro(x, y=None):
    intercept = pyro.sample("intercept", pyro.distributions.Normal(0.0, 1.0))
    slope = pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0))
    line = pyro.deterministic("line", intercept + slope * x["x"])
    with pyro.plate("results", len(line)):
        pyro.sample("y", pyro.distributions.Normal(line, 0.5), obs=y)


def in_numpyro(x, y=None):
    intercept = numpyro.sample("intercept", numpyro.distributions.Normal(0.0, 1.0))
    slope = numpyro.sample("slope", numpyro.distributions.Normal(0.0, 1.0))
    line = numpyro.deterministic("line", intercept + slope * x["x"])
    with numpyro.plate("results", len(line)):
        numpyro.sample("y", numpyro.distributions.Normal(line, 0.5), obs=y)


def conjugate(x, y):
    design = np.vander(x, 2, increasing=True)
    covariance = np.linalg.inv(np.eye(2) + design.T @ design / 0.25)
    return covariance @ design.T @ y / 0.25, covariance


def inf(data):
    mean, covariance = conjugate(data.x["x"], data.y)
    return lambda seed: np.random.default_rng(seed).multivariate_normal(mean, covariance)


def gen(x, z, seed):
    return z[0] + z[1] * x["x"]


@pytest.mark.parametrize(
    "model",
    [
        PyroModel(in_pyro, samples=400, steps=100),
        PyroModel(in_pyro, inference="svi", steps=500, site="line"),
        NumPyroModel(in_numpyro, samples=400, steps=100),
        NumPyroModel(in_numpyro, inference="svi", steps=500, site="line"),
        ScalarModel(inf, gen),
    ],
    ids=["pyro nuts", "pyro svi", "numpyro nuts", "numpyro svi", "scalar"],
)
def test_every_language_gives_the_conjugate_posterior(model, observed, on_line, draws):
    mean, covariance = conjugate(X, Y)
    design = np.vander(AT, 2, increasing=True)
    deviation = np.sqrt((design @ covariance @ design.T).diagonal())
    y = draws(model.inf(observed(X, Y), 0), on_line(AT), 400)
    assert (np.abs(y.mean(axis=0) - design @ mean) < 0.3 * deviation).all()
    np.testing.assert_allclose(y.std(axis=0), deviation, rtol=0.25)


def test_pyro_repeats_itself_and_leaves_global_state_alone(observed, on_line, draws):
    model, state = PyroModel(in_pyro, inference="svi", steps=5), torch.get_rng_state()
    first, second = (draws(model.inf(observed(X, Y), 3), on_line(AT), 8) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    assert not list(pyro.get_param_store().keys())


def test_a_wrong_site_is_named(observed, on_line, draws):
    posterior = PyroModel(in_pyro, inference="svi", steps=1, site="loss").inf(observed(X, Y), 0)
    with pytest.raises(NadsError, match="no site 'loss'"):
        draws(posterior, on_line(AT))


def test_a_scalar_model_drives_the_loop(line):
    model = ScalarModel(inf, gen)
    result = minimize(lambda p: -3 * p["x"], line, 5, model=model, fidelities=[4, 16], seed=0)
    assert result.best_parameters == {"x": 1.0}
