"""Densities and the joining of their maps, against independent truths."""

import numpy as np
import pytest
import scipy.stats
import torch
from scipy.ndimage import uniform_filter
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from nni_nads.densities import Sample
from nni_nads.densities.centred import Gaussian, MemoryBank, Mixture
from nni_nads.densities.coreset import coreset
from nni_nads.inspection.likeness import Likeness, to_remember
from nni_nads.inspection.pooling import CONTRAST, PEAK, moments_of, peak, pooled
from nni_nads.inspection.template import Folds, Template


def sample_of(patches, capacity=0):
    return Sample(patches, torch.arange(len(patches)) % 7, torch.eye(3), capacity, False)


def nll(density, rows, **options):
    return density(rows.T.reshape(1, 3, 5, 4), **options).flatten()


def test_the_gaussian_is_scipys_but_for_a_constant():
    patches, new = torch.randn(500, 3) @ torch.randn(3, 3), torch.randn(20, 3)
    covariance = (patches.T @ patches / 500).numpy()
    covariance += 0.05 * np.trace(covariance) / 3 * np.eye(3)
    law = scipy.stats.multivariate_normal(cov=covariance)
    actual = nll(Gaussian.fit(sample_of(patches)), new)
    np.testing.assert_allclose(actual, law.logpdf([0, 0, 0]) - law.logpdf(new), 1e-3)


def test_the_memory_measures_from_the_nearest_patch_and_can_forget_a_group():
    patches = torch.randn(300, 3).half().float()
    sample, stored = sample_of(patches, 300), patches[::7][:20]  # all of group 0
    memory = MemoryBank.fit(sample)
    assert nll(memory, stored).max() == 0
    others = NearestNeighbors(n_neighbors=1).fit(patches[sample.groups != 0])
    expected = 0.5 * (others.kneighbors(stored)[0][:, 0] * memory.scaling.item()) ** 2
    np.testing.assert_allclose(nll(memory, stored, without=[0]), expected, 1e-3)


def distances(memory, rows, without=()):
    nll = memory(rows.T.reshape(1, 3, 20, -1), without).flatten()
    return ((2 * nll).sqrt() / memory.scaling).numpy()


def nearest_of(centres, rows):
    return centres[NearestNeighbors(n_neighbors=1).fit(centres).kneighbors(rows)[1][:, 0]]


@pytest.fixture(scope="module")
def large_memory():
    return MemoryBank.fit(sample_of(torch.randn(9000, 3, generator=torch.manual_seed(0)), 8000))


def test_a_large_memory_holds_odd_patches_against_the_mean_of_eight_neighbours(large_memory):
    new, centres, groups = torch.randn(800, 3), large_memory.centres.float(), large_memory.groups
    new[:10] *= 5 / new[:10].norm(dim=1, keepdim=True)
    mean = sum(nearest_of(centres[k::8][groups[k::8] != 0], new[:10]) for k in range(8)) / 8
    expected = 4 / 3 * (new[:10] - mean).norm(dim=1)
    np.testing.assert_allclose(distances(large_memory, new, [0])[:10], expected, 1e-3)


def test_ordinary_patches_are_nearer_to_the_heat_of_a_close_look_than_to_a_glances():
    patches, new = torch.randn(9000, 3), torch.randn(800, 3)
    memory = MemoryBank.fit(sample_of(patches, 8192))
    centres = memory.centres.float()
    mean = sum(nearest_of(centres[k::8], new) for k in range(8)) / 8
    close, rough = 4 / 3 * (new - mean).norm(dim=1), (new - nearest_of(centres[:1024], new))
    found, close, rough = map(np.median, (distances(memory, new), close, rough.norm(dim=1)))
    assert abs(found - close) < 0.5 * (rough - close)


def test_a_memory_that_was_stored_without_a_glance_takes_the_one_nearest(large_memory):
    stored = {name: x for name, x in large_memory.state_dict().items() if name != "lookup"}
    new = torch.randn(800, 3)
    expected = (new - nearest_of(large_memory.centres.float(), new)).norm(dim=1)
    np.testing.assert_allclose(distances(MemoryBank(**stored), new), expected, atol=1e-3)


def test_contrast_takes_most_of_the_mean_around_each_position_off():
    maps = torch.randn(2, 9, 12)
    sums, counts = (uniform_filter(x, (1, 7, 7), mode="constant") for x in (maps, 0 * maps + 1))
    expected = maps.numpy() - 0.8 * sums / counts
    np.testing.assert_allclose(CONTRAST(maps), expected, atol=1e-5)


def test_a_coreset_covers_nearly_as_well_as_one_chosen_point_by_point():
    rare = 20 * torch.randn(30, 3)
    points = torch.cat([torch.randn(3000, 3), rare])

    def radius(chosen):
        return cdist(points, points[chosen]).min(1).max()

    greedy = [0]
    while len(greedy) < 128:
        greedy.append(cdist(points, points[greedy]).min(1).argmax())
    chosen = coreset(points, 128)
    assert len(set(chosen.tolist())) == 128
    assert radius(chosen) < 1.3 * radius(greedy) < 0.1 * radius(range(128))
    assert len(coreset(torch.ones(1000, 3), 128)) < 128  # copies are not worth their room


def test_the_template_is_the_posterior_mean_of_probabilistic_pca():
    grids, new = torch.randn(12, 2, 3, 4), torch.randn(5, 2, 3, 4)
    grids -= grids.mean(0)  # with no edge to register them by
    pca = PCA(6).fit(rows := grids.flatten(1).numpy())
    squares, noise = pca.singular_values_**2, 0.05 * np.square(rows - pca.mean_).sum(1).mean()
    expected = pca.inverse_transform(pca.transform(new.flatten(1)) * squares / (squares + noise))
    np.testing.assert_allclose(Template.fit([grids])(new).flatten(1), expected, atol=5e-3)


def test_the_template_scores_a_photo_as_one_that_never_saw_its_group():
    grids = torch.randn(8, 1, 2, 3, 4)
    groups = [0, 0, 1, 2, 3, 4, 5, 6]
    template = Folds(zip([0] * 8, groups, grids, strict=True), (2, 3, 4)).template()
    unaware = Template.fit([grids[2:, 0]])
    torch.testing.assert_close(template(grids[0], without=[0]), unaware(grids[0]))
    assert not torch.allclose(template(grids[0]), unaware(grids[0]), atol=0.1)


def test_each_kind_has_the_template_that_it_would_have_alone():
    rigid, rough = 0.1 * torch.randn(15, 2, 3, 4), 9 + torch.randn(9, 2, 3, 4)
    both = Template.fit([rigid[3:], rough[3:]])(torch.cat([rigid[:3], rough[:3]]))
    alone = [Template.fit([grids[3:]])(grids[:3]) for grids in (rigid, rough)]
    torch.testing.assert_close(both, torch.cat(alone))


def test_the_template_knows_which_pieces_go_together():
    def photos(juice, label):
        return torch.stack([juice, label], 1)[:, None, :, None] + 0.05 * torch.randn(
            len(juice), 1, 2, 8
        )

    kinds = torch.randn(40).sign()
    template = Template.fit([photos(kinds, kinds)])
    right, wrong = (
        (x - template(x)).square().sum((1, 2, 3))
        for x in (photos(kinds, kinds), photos(kinds, -kinds))
    )
    assert wrong.min() > 50 * right.max()


def test_a_member_that_is_hot_somewhere_in_every_good_photo_has_little_say():
    calm = torch.randn(200, 16, 16)
    spiky = calm.clone()
    spiky[:, 0, :3] = 20 + 5 * torch.randn(200, 1)
    for maps in (calm, spiky):
        peaks = peak([pooled(maps, PEAK, moments_of([maps], PEAK))], [0], hottest=3)
        assert peaks.std() == pytest.approx(1, abs=0.25)
    assert moments_of([calm[:1]], PEAK)[1, 1] > 1  # one photo says nothing of that spread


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


def test_a_patch_counts_more_near_a_known_defect_but_not_near_itself():
    good, rows, known = torch.randn(30, 3), 2 * torch.randn(20, 3), 2 * torch.randn(4, 2, 3)
    known[0, 0] = rows[7]  # so the first known defect is this very photo
    density, grid = MemoryBank.fit(sample_of(good, 30)), rows.T.reshape(1, 3, 5, 4)
    to_good, to_bad = (
        cdist(rows, centres, "sqeuclidean").min(1)
        for centres in (density.centres, known[1:].flatten(0, 1))
    )
    expected = np.maximum(1, 1 + 1.5 * (1 - 0.7 * to_bad / to_good))
    factors = Likeness().raised(density.nll(grid), density, grid, known) / density.nll(grid)
    assert factors.flatten().tolist() == pytest.approx(expected.tolist(), rel=1e-4)
    assert expected.min() == 1 and expected.max() > 1.3


def test_the_ordinary_patches_beside_a_small_known_defect_are_not_remembered():
    heat = torch.tensor([20.0, 15, 4, 4, 3, 3, 2, 2])
    assert set(to_remember([(heat, heat[:, None])]).flatten().tolist()) == {20, 15}


def test_each_tile_that_shows_a_known_defect_is_remembered():
    """The second overlaps the first, and none of its patches is among the eight oddest."""
    heats = [torch.arange(20.0, 12, -1), torch.arange(12.0, 4, -1), torch.arange(2.0, -6, -1)]
    remembered = to_remember([(heat, heat[:, None]) for heat in heats])
    assert sorted(remembered.flatten().tolist()) == [12, 14, 15, 16, 17, 18, 19, 20]
