import numpy as np
import pytest
from nni import parameter_expressions
from scipy.stats import ks_2samp

from nni_nads import NadsError
from nni_nads.probo.space import Space

NUMERIC = {
    "randint": [-2, 5],
    "uniform": [-1, 3],
    "quniform": [1, 10, 2.5],
    "loguniform": [1e-4, 10],
    "qloguniform": [1, 1000, 10],
    "normal": [2, 3],
    "qnormal": [2, 3, 0.1],
    "lognormal": [0, 1],
    "qlognormal": [0, 1, 1],
}
NESTED = {
    "layer": {
        "_type": "choice",
        "_value": [
            {"_name": "none"},
            {
                "_name": "conv",
                "size": {"_type": "choice", "_value": [5, 1, 3]},
                "pool": {
                    "_type": "choice",
                    "_value": [
                        {"_name": "no"},
                        {"_name": "max", "size": {"_type": "randint", "_value": [2, 4]}},
                    ],
                },
            },
        ],
    }
}
ODD_CHOICES = {"odd": {"_type": "choice", "_value": ["a", None, True, [1, 2], {"k": 1}]}}


def sample(search_space, count):
    space = Space(search_space)
    x = space.points(np.random.default_rng(0).random((count, len(space.axes))))
    return space, x, [space.decode(u) for u in x.positions]


@pytest.mark.parametrize("kind", NUMERIC)
def test_a_uniform_position_gives_nnis_own_distribution(kind):
    _, _, trials = sample({"p": {"_type": kind, "_value": NUMERIC[kind]}}, 2000)
    state = np.random.RandomState(0)
    truth = [getattr(parameter_expressions, kind)(*NUMERIC[kind], state) for _ in range(2000)]
    ours = [trial["p"] for trial in trials]
    assert ks_2samp(np.round(ours, 9), np.round(truth, 9)).statistic < 0.05


def test_parameters_and_positions_make_a_round_trip():
    numeric = {kind: {"_type": kind, "_value": values} for kind, values in NUMERIC.items()}
    space, x, trials = sample(numeric | NESTED | ODD_CHOICES, 200)
    np.testing.assert_allclose(space.encode(trials).positions, x.positions, atol=1e-4)
    assert {type(trial["randint"]) for trial in trials} == {int}
    assert {type(trial["qloguniform"]) for trial in trials} == {int}


def test_a_nested_space_has_exactly_its_own_points():
    _, x, trials = sample(NESTED, 500)
    pools = [{"_name": "no"}, {"_name": "max", "size": 2}, {"_name": "max", "size": 3}]
    truth = [{"_name": "conv", "size": size, "pool": pool} for size in (1, 3, 5) for pool in pools]
    assert {str(trial["layer"]) for trial in trials} == set(map(str, [*truth, {"_name": "none"}]))
    assert len(np.unique(x.positions, axis=0)) == 10


def test_models_see_numbers_in_order_and_other_options_equally_far_apart():
    space = Space({"n": {"_type": "choice", "_value": [64, 8, 16]}} | ODD_CHOICES)
    x = space.encode([{"n": 8, "odd": "a"}, {"n": 16, "odd": None}, {"n": 64, "odd": [1, 2]}])
    assert x["n"].tolist() == [8, 16, 64]
    assert x["odd"].tolist() == [0, 1, 3]
    assert (np.diff(x.features[:, 0]) > 0).all()
    options = x.features[:, x.columns(["odd"])]
    np.testing.assert_allclose(np.linalg.norm(options - np.roll(options, 1, 0), axis=1), 1)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ([0, 1], "expected"),
        ({"_type": "unifrom", "_value": [0, 1]}, "_type must be one of"),
        ({"_type": "uniform", "_value": [1, 0]}, "below the upper"),
        ({"_type": "uniform", "_value": [0, float("inf")]}, "2 finite numbers"),
        ({"_type": "randint", "_value": [3, 3]}, "below the upper"),
        ({"_type": "quniform", "_value": [0, 1]}, "3 finite numbers"),
        ({"_type": "quniform", "_value": [0, 1, 0]}, "step"),
        ({"_type": "loguniform", "_value": [0, 1]}, "positive"),
        ({"_type": "normal", "_value": [0, 0]}, "sigma"),
        ({"_type": "choice", "_value": []}, "needs an option"),
        ({"_type": "choice", "_value": [{"_name": "a"}, {"_name": "a"}]}, "_name of its own"),
    ],
)
def test_a_bad_parameter_is_named_with_the_cause(spec, cause):
    with pytest.raises(NadsError, match=f"'rate'.*{cause}"):
        Space({"rate": spec})
