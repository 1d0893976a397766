import itertools
import json
from collections import Counter

import pytest
import scipy.stats
import torch

from nni_nads.search.distribution import ArchitectureDistribution
from nni_nads.search.objective import score_function
from nni_nads.search.sampler import ArchitectureSampler
from nni_nads.waic import waic

VALUES = {"a": ["x", "y", "z"], "b": [[0, 1], [0, 2]]}
P = {"a": torch.tensor([0.7, 0.2, 0.1]), "b": torch.tensor([0.4, 0.6])}
JOINT = torch.outer(P["a"], P["b"]).flatten().double()
ALL = [dict(zip(VALUES, pair, strict=True)) for pair in itertools.product(*VALUES.values())]


@pytest.fixture
def sampler():
    sampler = ArchitectureSampler(VALUES)
    for row, p in zip(sampler.logits.data, P.values(), strict=True):
        row[: len(p)] = p.log() + 3
    return sampler


def assert_frequencies(indices, probabilities):
    counts = Counter(indices)
    observed = [counts[k] for k in range(len(probabilities))]
    expected = probabilities.double() / probabilities.double().sum() * len(indices)
    assert scipy.stats.chisquare(observed, expected).pvalue > 1e-3


def test_distribution_agrees_with_enumeration(sampler):
    stored = json.dumps(sampler.distribution().to_json())
    distribution = ArchitectureDistribution.from_json(json.loads(stored))
    assert [distribution.log_prob(a).exp().item() for a in ALL] == pytest.approx(JOINT, rel=1e-5)
    assert distribution.entropy().item() == pytest.approx(scipy.stats.entropy(JOINT), rel=1e-5)
    assert distribution.mode == ALL[JOINT.argmax()]
    assert distribution.probabilities["b"] == pytest.approx({(0, 1): 0.4, (0, 2): 0.6})


def test_samples_follow_the_learned_categorical(sampler):
    distribution = sampler.distribution()
    assert_frequencies([ALL.index(distribution.sample()) for _ in range(4000)], JOINT)


def test_both_kinds_of_draws_follow_it_too(sampler):
    assert_frequencies(sampler.relaxed(8000, 1.5)["a"].weights.argmax(1).tolist(), P["a"])
    assert_frequencies(sampler.discrete(8000)[0]["b"].hard, P["b"])


def test_waic_is_the_weighted_mean_less_the_weighted_variance():
    values, weights = torch.tensor([[1.0], [3.0]]), torch.tensor([0.25, 0.75])
    assert waic(values, 2).item() == 2 - 2 * 1
    assert waic(values, 2, weights).item() == 2.5 - 2 * 0.75


def test_score_function_is_unbiased_by_enumeration():
    logits = torch.randn(3, dtype=torch.float64, requires_grad=True)
    table = torch.randn(3, 5, dtype=torch.float64)  # each candidate's log-likelihoods
    exact = estimate = 0
    for drawn in map(list, itertools.product(range(3), repeat=3)):
        log_probs = logits.log_softmax(0)[drawn]
        chance = log_probs.sum().exp()
        exact += chance * waic(table[drawn], 0.7).mean()
        estimate += chance.detach() * score_function(
            lambda x: waic(x, 0.7), table[drawn], log_probs
        )
    gradients = [torch.autograd.grad(v, logits, retain_graph=True) for v in (estimate, exact)]
    torch.testing.assert_close(*gradients)
