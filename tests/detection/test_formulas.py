"""Scores and their joining, against values worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch

from nni_nads.detection.scorer import Scorer
from nni_nads.detection.spec import Term
from nni_nads.flow import AdaptiveGlow, Latent
from nni_nads.scores import Evidence
from nni_nads.scores.ensemble import FittedScore
from nni_nads.scores.likelihood import Likelihood
from nni_nads.scores.local import Local
from nni_nads.scores.statistics import activity, structure, textures
from nni_nads.scores.typicality import Typicality


def evidence(log_likelihoods=None, log_dets=None, norms=None, heat=None):
    """Of one member with one level."""
    count = len(log_likelihoods or log_dets or heat)
    columns = [column or [0] * count for column in (log_likelihoods, log_dets, norms)]
    log_likelihoods, *statistics = torch.tensor(columns, dtype=torch.float64)
    return Evidence(
        log_likelihoods[:, None],
        torch.stack(statistics, dim=1).view(count, 1, 2, 1),
        torch.tensor(heat or [[[0.0]]] * count),
        torch.zeros(count),
        torch.ones(1, dtype=torch.float64),
        dimensions=1,
    )


def test_typicality_is_the_log_distance_in_deviations():
    # The nearest other point is 1, 1, 2, 4 and 8 away: 0, 0, 1, 2 and 3 in units of log 2.
    # Their median is 1, and their 16% and 84% quantiles are 0 and 2.36, so a deviation is 1.18.
    score = FittedScore.fit(Typicality(neighbours=1), evidence(log_dets=[0, 1, 3, 7, 15]))
    values = score(evidence(log_dets=[17, 31, -16, 7.5]))  # 2, 16, 16 and 1/2 away
    assert values.tolist() == pytest.approx([0, 3 / 1.18, 3 / 1.18, -2 / 1.18])
    assert score.scale.tolist() == [0, 1]


def test_typicality_averages_its_neighbours_distances():
    # The mean distances to the two nearest others are 2, 1.5, 2.5, 5 and 10.
    score = FittedScore.fit(Typicality(neighbours=2), evidence(log_dets=[0, 1, 3, 7, 15]))
    low = 0.36 * math.log(1.5) + 0.64 * math.log(2)
    high = 0.64 * math.log(5) + 0.36 * math.log(10)
    expected = math.log((5 + 13) / 2 / 2.5) / ((high - low) / 2)
    assert score(evidence(log_dets=[20])).item() == pytest.approx(expected)


def test_relative_typicality_divides_by_the_spacing_of_the_neighbours():
    # Beside points 1 apart and points 100 apart, 3 and 300 away are equally odd.
    normal = evidence(log_dets=[0, 1, 2, 1000, 1100, 1200, 1500])
    score = FittedScore.fit(Typicality(neighbours=1, relative={"volume": 1, "joint": 1}), normal)
    dense, sparse, nearer = score(evidence(log_dets=[5, 700, 800])).tolist()
    assert dense == pytest.approx(sparse)
    assert nearer < sparse


def test_soft_typicality_is_a_soft_maximum_of_the_groups():
    normal = evidence(log_dets=[4] * 5, norms=[0, 1, 3, 7, 15])
    score = FittedScore.fit(Typicality(neighbours=1, softness=0.5), normal)
    expected = 0.5 * math.log(math.exp(2 * 3 / 1.18) + math.exp(0))
    assert score(evidence(log_dets=[4], norms=[31])).item() == pytest.approx(expected)


def test_typicality_takes_the_worse_of_the_volume_and_all_statistics():
    # Only the norms vary among the normal items, so the volume alone sees nothing.
    normal = evidence(log_dets=[4] * 5, norms=[0, 1, 3, 7, 15])
    score = FittedScore.fit(Typicality(neighbours=1), normal)
    values = score(evidence(log_dets=[4, 4], norms=[31, 7.5]))
    assert values.tolist() == pytest.approx([3 / 1.18, 0])


def test_local_is_the_mean_of_the_hottest_share():
    score = FittedScore.fit(Local(share=0.5), evidence(heat=[[[8.0, 10, 12]]]))  # 10 ± 2
    assert score(evidence(heat=[[[10.0, 20], [6, 12]]])).item() == pytest.approx((5 + 1) / 2)


def test_ensembles_are_joined_by_the_largest_deviation_and_a_lone_term_keeps_its_unit():
    # From 0 to 100, the median is 50 and the quantiles lie 34 either side of it.
    normal = {"a": [-x for x in range(101)], "b": [-1000 - 10 * x for x in range(101)]}
    ensembles = {name: torch.nn.Module() for name in normal}
    new = {"a": evidence([-118, -50, -16]), "b": evidence([-1840, -2520, -820])}
    for name, ensemble in ensembles.items():
        ensemble.scores = {"likelihood": FittedScore.fit(Likelihood(), evidence(normal[name]))}
    default = [Term(ensemble="b", score="likelihood")]
    spec = SimpleNamespace(default=default, describing=None, input=SimpleNamespace(extractors={}))
    joined = Scorer(spec, ensembles).joined(new, [], torch.zeros(3, 1)).scores
    assert joined["likelihood"].tolist() == pytest.approx([max(2, 1), max(0, 3), max(-1, -2)])
    assert joined["default"].tolist() == [1840, 2520, 820]


def test_texture_is_each_channels_contrast_and_roughness_down_and_across():
    stripes = torch.tensor([1.0, 5.0]).repeat(1, 1, 4, 2)  # which change from column to column
    silent = torch.zeros(1, 4, 4)
    [found] = textures([Latent(torch.zeros(1, 1, 4, 4), silent, inputs=stripes)])
    assert found.exp()[0].tolist() == pytest.approx([2.001, 0.001, 4.001], rel=1e-5)
    assert torch.equal(textures([Latent(stripes, silent)])[0], found)
    assert textures([Latent(stripes[:, :, :1], silent[:, :1])])[0].isfinite().all()


def test_structure_tells_an_edge_from_an_even_texture_of_the_same_values():
    def of(image):
        return structure([Latent(image[None, None], torch.zeros(1, *image.shape))]).exp()[0]

    places = torch.arange(16)
    edge, checks = (places >= 8).float().expand(16, 16), (places + places[:, None]) % 2.0
    assert of(edge)[:3].tolist() == pytest.approx([0.501] * 3)
    assert of(checks)[:3].tolist() == pytest.approx([0.001] * 3)
    assert of(edge)[3] > 20 * of(checks)[3]
    assert of(edge[:1]).isfinite().all()


@pytest.mark.parametrize("context", ["masked_conv", "zero"])
def test_activity_is_the_mean_response_of_each_levels_context(context):
    def choose(label, candidates):
        return candidates[context if "context" in label else next(iter(candidates))]()

    flow = AdaptiveGlow((1, 8, 8), depth=1, width=4, choose=choose)
    with torch.no_grad():
        for level in flow.levels:
            if stem := getattr(level.autoregression.context, "stem", None):
                stem.weight.zero_()
                stem.bias.copy_(torch.arange(64.0) - 2)
        found = activity(flow.encode(torch.rand(3, 1, 8, 8))).exp()
    expected = [0.01 + max(0, k - 2) for k in range(64)] * 2 if stem else []
    assert found[2].tolist() == pytest.approx(expected, rel=1e-5)
