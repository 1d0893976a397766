"""Densities, joining and choosing, against independent truths."""

from itertools import product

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
from nni_nads.detection.likeness import raised, to_remember
from nni_nads.detection.pooling import POOLINGS, moments_of, peak, pooled
from nni_nads.detection.template import Folds, Template
from nni_nads.pipeline.cache import Entry
from nni_nads.pipeline.objective import Labels
from search_spaces.defects import DefectSpace


def sample_of(patches, capacity=0):
    return Sample(patches, torch.arange(len(patches)) % 7, torch.eye(3), capacity, False)


def nll(density, rows, **options):
    return density(rows.T.reshape(1, 3, 5, 4), **options).nll.flatten()


def labels_of(**counts):
    counts = {"varied": 0, "known": 0} | counts
    return Labels.of({kind: [Entry(kind, (0,) * count)] for kind, count in counts.items()})


def test_the_gaussian_is_scipys_but_for_a_constant():
    patches, new = torch.randn(500, 3) @ torch.randn(3, 3), torch.randn(20, 3)
    covariance = (patches.T @ patches / 500).numpy()
    covariance += 0.05 * np.trace(covariance) / 3 * np.eye(3)
    law = scipy.stats.multivariate_normal(cov=covariance)
    actual = nll(Gaussian.fit(sample_of(patches)), new)
    np.testing.assert_allclose(actual, law.logpdf([0, 0, 0]) - law.logpdf(new), 1e-3)


def test_the_memory_measures_from_the_nearest_patch_and_can_forget_a_group():
    patches = torch.randn(300, 3).half().float()
    sample, own = sample_of(patches, 300), patches[::7][:20]  # all of group 0
    memory = MemoryBank.fit(sample)
    assert nll(memory, own).max() == 0
    others = NearestNeighbors(n_neighbors=1).fit(patches[sample.groups != 0])
    expected = 0.5 * (others.kneighbors(own)[0][:, 0] * memory.scaling.item()) ** 2
    np.testing.assert_allclose(nll(memory, own, without=[0]), expected, 1e-3)


def distances(memory, rows, without=()):
    nll = memory(rows.T.reshape(1, 3, 20, -1), without).nll.flatten()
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
    stored = {name: own for name, own in large_memory.state_dict().items() if name != "glance"}
    new = torch.randn(800, 3)
    expected = (new - nearest_of(large_memory.centres.float(), new)).norm(dim=1)
    np.testing.assert_allclose(distances(MemoryBank(**stored), new), expected, atol=1e-3)


def test_contrast_takes_most_of_the_mean_around_each_position_off():
    maps = torch.randn(2, 9, 12)
    sums, counts = (uniform_filter(x, (1, 7, 7), mode="constant") for x in (maps, 0 * maps + 1))
    expected = maps.numpy() - 0.8 * sums / counts
    np.testing.assert_allclose(POOLINGS["contrast"](maps), expected, atol=1e-5)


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
    alone = [Template.fit([own[3:]])(own[:3]) for own in (rigid, rough)]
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
        peaks = peak([pooled(maps, "peak", moments_of([maps], "peak"))], [0], hottest=3)
        assert peaks.std() == pytest.approx(1, abs=0.25)
    assert moments_of([calm[:1]], "peak")[1, 1] > 1  # one photo says nothing of that spread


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


def test_the_space_judges_every_detector_as_the_ensemble_joins_it():
    choices = {"scale": ["224", "448"], "extractor": ["a", "b", "colour"], "density": ["only"]}
    maps, labels = torch.randn(2, 3, 1, 10, 16), labels_of(good=4, synthetic=6)
    space = DefectSpace(choices, 2, maps, labels)
    assert list(space.simplify()) == ["scale-0", "extractor-0", "scale-1", "extractor-1"]
    for picks in product(range(2), range(3), repeat=2):
        names = (
            choices[k][pick] for k, pick in zip(["scale", "extractor"] * 2, picks, strict=True)
        )
        detector = space.freeze(dict(zip(space.simplify(), names, strict=True)))
        own = [maps[picks[0], picks[1], 0], maps[picks[2], picks[3], 0]]
        peaks = peak(own, [(picks[k], picks[k + 1] == 2) for k in (0, 2)], hottest=3).numpy()
        low, median, high = np.quantile(peaks[:4], [0.16, 0.5, 0.75])
        scores = np.arcsinh((peaks - median) / (high - low) * 1.67)
        bad = 0.05 + 0.9 / (1 + np.exp(3.6 - scores * np.log1p(np.exp(3))))
        expected = [*np.log(1 - bad[:4]) * 5 / 4, *np.log(bad[4:]) * 5 / 6]
        np.testing.assert_allclose(detector(torch.arange(10)).detach(), expected, 1e-2, 1e-4)


def test_blemished_good_photos_move_neither_the_scores_nor_much_of_the_likelihood():
    labels, peaks = labels_of(good=4000, synthetic=1), 5 + 2 * torch.randn(4001)
    np.testing.assert_allclose(labels.scores(peaks).sinh(), (peaks - 5) / 2, 0.06, 0.06)
    blemished = peaks.where(peaks < 8, 1000)
    assert torch.equal(labels.scores(blemished)[peaks < 8], labels.scores(peaks)[peaks < 8])
    worst = labels.log_likelihoods(-1000.0 * labels.signs) / labels.weights
    np.testing.assert_allclose(worst, np.log(0.05), 1e-5)


def test_good_photos_weigh_half_and_known_defects_outweigh_synthetic_ones():
    labels = labels_of(good=3, varied=1, synthetic=70, known=30)
    shares = [part.sum() / 104 for part in np.split(labels.weights.numpy(), [4, 74])]
    assert shares == pytest.approx([0.5, 0.125, 0.375])


def test_the_prior_weighs_more_with_few_photos_and_less_with_known_defects():
    few, many, known = (
        labels_of(good=good, synthetic=70, known=known).evidence
        for good, known in ((2, 0), (48, 0), (48, 10))
    )
    assert few < many / 3 and many == pytest.approx(known / 2)


def test_a_patch_counts_more_near_a_known_defect_but_not_near_itself():
    good, rows, known = torch.randn(30, 3), 2 * torch.randn(20, 3), 2 * torch.randn(4, 2, 3)
    known[0, 0] = rows[7]  # so the first known defect is this very photo
    density, grid = MemoryBank.fit(sample_of(good, 30)), rows.T.reshape(1, 3, 5, 4)
    to_good, to_bad = (
        cdist(rows, own, "sqeuclidean").min(1) for own in (density.centres, known[1:].flatten(0, 1))
    )
    expected = np.maximum(1, 1 + 1.5 * (1 - 0.7 * to_bad / to_good))
    factors = raised(density.nll(grid), density, grid, known) / density.nll(grid)
    assert factors.flatten().tolist() == pytest.approx(expected.tolist(), rel=1e-4)
    assert expected.min() == 1 and expected.max() > 1.3


def test_the_ordinary_patches_beside_a_small_known_defect_are_not_remembered():
    heat = torch.tensor([20.0, 15, 4, 4, 3, 3, 2, 2])
    assert set(to_remember([(heat, heat[:, None])]).flatten().tolist()) == {20, 15}


def test_each_tile_that_shows_a_known_defect_is_remembered():
    """The second overlaps the first, and none of its patches is among the eight oddest."""
    heats = [torch.arange(20.0, 12, -1), torch.arange(12.0, 4, -1), torch.arange(2.0, -6, -1)]
    remembered = to_remember([(own, own[:, None]) for own in heats])
    assert sorted(remembered.flatten().tolist()) == [12, 14, 15, 16, 17, 18, 19, 20]
