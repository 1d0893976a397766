"""M draws as one batch, against M plain passes."""

import pytest
import torch
import torch.nn.functional as F

from nni_nads import NADS, DensityEstimation
from nni_nads.search.mixed import Draws, MixedLayer
from nni_nads.search.sampler import using_draws
from search_spaces.glow import GlowSpace

SHAPE = (2, 8, 6)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def search(perturb):
    strategy = NADS()
    space = strategy.mutate_model(GlowSpace(SHAPE, levels=2, depth=2, width=16))
    module = strategy.configure_oneshot_module(DensityEstimation())
    module.set_model(space)
    return perturb(module, 0.03)


def run(search, x, draw, plain=False):
    torch.manual_seed(1)
    draws = draw(search.sampler)
    if plain:
        draws = {label: Draws(used, weights) for label, (used, weights, _) in draws.items()}
    search._batched = not plain
    for layer in search._layers:
        layer.merge = not plain
    with using_draws(draws, search._layers):
        values = search.log_likelihoods(x, draws)
        loss = (values * torch.linspace(-1, 2, values.numel()).view_as(values).to(values)).sum()
        return values, *torch.autograd.grad(loss, list(search.parameters()), materialize_grads=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "draw",
    [lambda s: s.relaxed(3, 1.5), lambda s: s.discrete(3)[0]],
    ids=["relaxed", "hard"],
)
@pytest.mark.parametrize(("kernel", "recompute"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_batched_draws_equal_separate_plain_passes(search, draw, kernel, recompute, device):
    search.to(device)
    x = torch.rand(2, *SHAPE, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = run(search, x, draw, plain=True)
        search.model.accelerate(kernel=kernel, recompute=recompute)
        actual = run(search, x, draw)
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, e, rtol=0, atol=2e-3 * e.abs().max().item() + 1e-5)


def test_a_one_hot_mixture_equals_the_frozen_model(search):
    distribution = search.sampler.distribution()
    architectures = [distribution.sample() for _ in range(2)]
    draws = {
        label: Draws(
            range(9),
            F.one_hot(torch.tensor([values.index(a[label]) for a in architectures]), 9).float(),
        )
        for label, values in distribution.values.items()
    }
    x = torch.rand(3, *SHAPE)
    frozen = torch.stack([search.model.freeze(a)(x) for a in architectures])
    torch.testing.assert_close(search.log_likelihoods(x, draws), frozen)


def test_the_variance_comes_from_the_architectures_alone(search):
    x = torch.rand(2, *SHAPE)
    draws = search.sampler.relaxed(4, 1.5)
    assert search.log_likelihoods(x, draws).var(0).min() > 1e-4
    alike = {label: d._replace(weights=d.weights[:1].expand(4, -1)) for label, d in draws.items()}
    assert search.log_likelihoods(x, alike).var(0).max() < 1e-8
    assert all(layer.draws is None for layer in search.modules() if isinstance(layer, MixedLayer))
