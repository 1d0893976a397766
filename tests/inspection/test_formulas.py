"""Densities, joining and choosing, against independent truths."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.neighbors import NearestNeighbors

from nni_nads.densities import Sample
from nni_nads.densities.centred import Gaussian, MemoryBank, Mixture
from nni_nads.detection.ensemble import peak
from nni_nads.pipeline.cache import Entry
from nni_nads.pipeline.objective import Labels
from nni_nads.pipeline.plan import EnsemblePlan
from nni_nads.pipeline.selection import improved, is_better, is_better_scale, merits
from nni_nads.search.distribution import ArchitectureDistribution
from nni_nads.settings import Settings
from search_spaces.defects import DefectSpace


def sample_of(patches, capacity=0):
    return Sample(patches, torch.arange(len(patches)) % 7, torch.eye(3), capacity, False)


def nll(density, rows, **options):
    return density(rows.T.reshape(1, 3, 5, 4), **options).nll.flatten()


def labels_of(**counts):
    return Labels.of({kind: [Entry(kind, (0,) * count)] for kind, count in counts.items()})


def judged_by(scores, known=0):
    labels = labels_of(good=50, synthetic=50, known=known)
    return SimpleNamespace(labels=labels, scores=scores, cost=lambda members: 0)


def test_the_gaussian_is_scipys_but_for_a_constant():
    patches, new = torch.randn(500, 3) @ torch.randn(3, 3), torch.randn(20, 3)
    covariance = (patches.T @ patches / 500).numpy()
    covariance += 0.05 * np.trace(covariance) / 3 * np.eye(3)
    law = scipy.stats.multivariate_normal(cov=covariance)
    actual = nll(Gaussian.fit(sample_of(patches)), new)
    np.testing.assert_allclose(actual, law.logpdf([0, 0, 0]) - law.logpdf(new), 1e-3)


def test_the_memory_measures_from_the_nearest_patch_and_can_forget_a_group():
    patches = torch.randn(300, 3).half().float()
    sample, own = sample_of(patches, 192), patches[::7][:20]  # all of group 0
    memory = MemoryBank.fit(sample)
    assert nll(memory, own).max() == 0
    others = NearestNeighbors(n_neighbors=1).fit(patches[:192][sample.groups[:192] != 0])
    expected = 0.5 * (others.kneighbors(own)[0][:, 0] * memory.scaling.item()) ** 2
    np.testing.assert_allclose(nll(memory, own, without=[0]), expected, 1e-3)


def test_the_mixture_sees_the_gap_that_the_gaussian_covers():
    patches = 0.3 * torch.randn(2000, 3) + 5 * torch.randn(2000, 1).sign()
    gap, normal = torch.zeros(20, 3), patches[:20]
    for fit, sees in ((Gaussian.fit, False), (Mixture.fit, True)):
        density = fit(sample_of(patches))
        assert (nll(density, gap).min() > nll(density, normal).max()) == sees


def test_maps_of_one_scale_are_joined_before_the_peak_and_scales_after():
    first, second = torch.tensor([[[6.0, 0, 1]]]), torch.tensor([[[0.0, 6, 3]]])
    coarse = torch.tensor([[[9.0]]])
    assert peak([first, second], [448, 448], hottest=1) == 3
    assert peak([first, second], [224, 448], hottest=1) == 6
    assert peak([first, coarse, second], [448, 224, 448], hottest=2) == (2 * 3 + 9) / 3


def test_the_space_gives_the_likelihood_of_the_label_less_the_cost():
    space = DefectSpace(
        {"scale": ["224", "448"], "extractor": ["only"], "density": ["a", "b", "c"]}
    )
    assert list(space.simplify()) == ["scale", "density"]
    table = torch.zeros(2, 2, 1, 3, 4)
    table[:, 1, 0, 2] = torch.tensor([[1.5, 1, 2, 0.1], [1.5, -1, 1, 0.1]])
    p = 1 / (1 + np.exp(2 - 1.5 * np.log1p(np.exp(2))))
    actual = space.freeze({"scale": "448", "density": "c"})(table)
    assert actual.tolist() == pytest.approx([2 * np.log(p) - 0.1, np.log(1 - p) - 0.1], rel=1e-5)


def test_good_photos_weigh_half_and_known_defects_outweigh_synthetic_ones():
    labels = labels_of(good=4, synthetic=70, known=9)
    shares = [part.sum() / 83 for part in np.split(labels.weights, [4, 74])]
    assert shares == pytest.approx([0.5, 0.125, 0.375])
    backwards = labels.log_likelihoods(-labels.signs.astype(float))
    assert backwards.mean() == pytest.approx(np.log(0.5))


def test_a_set_takes_the_member_that_adds_most_and_not_the_second_best():
    finds = {"a": range(30), "b": range(25), "c": range(30, 45)}
    choices = {"extractor": list(finds), "density": ["memory-bank"]}
    ensemble = EnsemblePlan(choices=choices, settings=Settings())
    a, b, c = (ensemble.member(extractor=name) for name in finds)

    def scores(members):
        found = [any(k in finds[member.extractor] for member in members) for k in range(50)]
        return 3.0 * np.array([0] * 50 + found)

    uniform = ArchitectureDistribution(choices)
    chosen = improved([a, b], ensemble, uniform, judged_by(scores), torch.Generator())
    assert chosen == [a, c]


@pytest.mark.parametrize(
    ("found", "sees_all", "wins"),
    [(20, True, False), (39, True, True), (41, False, False), (50, False, True)],
)
def test_a_cheaper_set_wins_among_equals_only_if_it_sees_every_pixel(found, sees_all, wins):
    def scores(members):  # a set is here the number of the 50 anomalies that it finds
        return 3.0 * np.array([0] * 50 + [k < members[0] for k in range(50)])

    gains = merits(judged_by(scores), [found]) - merits(judged_by(scores), [40])
    assert is_better_scale(gains, sees_all) == wins


@pytest.mark.parametrize(("found", "wins"), [([0, 1, 2, 3, 5, 6, 7], False), (range(9), True)])
def test_a_change_must_find_clearly_more_of_the_known_defects(found, wins):
    def scores(members):  # a set is here the known defects that it finds
        return 3.0 * np.array([0] * 50 + [1] * 50 + [k in members for k in range(10)])

    assert is_better(judged_by(scores, known=10), found, [0, 1, 2, 3, 4, 8]) == wins
