import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from nni_nads import NadsError
from nni_nads.detection import conformal

scores = st.lists(st.integers(0, 30).map(float), min_size=19, max_size=120)


@settings(derandomize=True, deadline=None)
@given(scores, scores, st.sampled_from([0.05, 0.1, 0.29, 0.5]))
def test_p_values_count_and_the_threshold_agrees(normal, new, rate):
    p = conformal.p_values(new, normal)
    assert p.tolist() == [(1 + sum(c >= s for c in normal)) / (1 + len(normal)) for s in new]
    assert np.array_equal(np.array(new) > conformal.threshold(normal, rate), p <= rate)


@pytest.mark.parametrize(("rate", "rank"), [(0.01, 2), (0.05, 10)])
def test_false_alarms_are_beta_binomial(rate, rank):
    draws = np.random.default_rng(0).exponential(size=(2000, 699))
    counts = [(conformal.p_values(row[199:], row[:199]) <= rate).sum() for row in draws]
    law = scipy.stats.betabinom(500, rank, 200 - rank)
    assert np.mean(counts) == pytest.approx(law.mean(), rel=0.05)
    assert np.std(counts) == pytest.approx(law.std(), rel=0.08)


@pytest.mark.parametrize(
    ("left_out", "expected"), [(0, 0.05), (4, 0.05), (16, 0.08 + 0.92 * 0.05 / 3)]
)
def test_good_items_that_were_taken_for_suspects_count_towards_the_rate(left_out, expected):
    rates = []
    for scores in np.sort(np.random.default_rng(0).random((400, 200))):
        kept = scores[: 200 - left_out]
        normal = conformal.smoothed(kept, np.arange(len(kept)), 0, 0.05, left_out / 200)
        rates.append(1 - conformal.threshold(normal, 0.05))
    assert np.mean(rates) == pytest.approx(expected, abs=0.003)


def test_the_rate_holds_among_few_items_of_which_a_good_one_may_be_a_suspect():
    """One good item in 25 is far out, as a photo with the tray's edge in view is."""
    rng, rates = np.random.default_rng(0), []
    for scores in rng.gumbel(size=(1000, 30)):
        kept = scores[rng.random(30) > 0.04]
        normal = conformal.smoothed(kept, np.arange(len(kept)), 0, 0.05, 1 - len(kept) / 30)
        rates.append(0.04 + 0.96 * scipy.stats.gumbel_r.sf(conformal.threshold(normal, 0.05)))
    assert np.mean(rates) < 0.07  # with the highest kept score as the threshold, it is 0.077


def test_one_percent_needs_99_items():
    assert conformal.threshold(np.arange(99), 0.01) == 98
    with pytest.raises(NadsError, match="at least 99 calibration items, and there are 98"):
        conformal.threshold(np.arange(98), 0.01)
    with pytest.raises(NadsError, match="between 0 and 1"):
        conformal.threshold(np.arange(98), 5)


def test_discoveries_equal_scipys():
    p = np.random.default_rng(0).beta(0.3, 1, 200)
    expected = scipy.stats.false_discovery_control(p) <= 0.1
    assert 0 < expected.sum() < 200
    assert conformal.discoveries(np.append(p, [0] * 50), 0.1).tolist() == [*expected, *[True] * 50]
