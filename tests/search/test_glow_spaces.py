"""The spaces over pixels in a plain `NasExperiment`, with choices and layers of a user's."""

import nni
import pytest
import torch
from nni.nas.evaluator.pytorch import DataLoader, Lightning, Trainer
from nni.nas.experiment import NasExperiment
from nni.nas.nn.pytorch import LayerChoice, ModelSpace
from nni.nas.strategy import DARTS
from torch import nn

from nni_nads import NADS, DensityEstimation
from nni_nads.flow.fast import build, compiled
from nni_nads.flow.layers import AffineCoupling
from nni_nads.search.sampler import using_draws
from search_spaces.glow import AdaptiveGlowSpace, GlowSpace

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE, SIZES = (1, 4, 4), {"levels": 1, "depth": 2, "width": 16}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # for NNI's experiment folder


def searched(space, strategy, x=None, epochs=1):
    loader = DataLoader(torch.rand(64, *SHAPE) if x is None else x, batch_size=32)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
    experiment = NasExperiment(
        space, Lightning(DensityEstimation(), trainer, loader, loader), strategy
    )
    assert experiment.run()
    experiment.stop()
    return strategy


def assert_exact(flow, shape=SHAPE):
    """Its density is that of autograd's Jacobian."""
    x = torch.rand(1, *shape).double()

    def latents(row):
        return torch.cat([part.z.flatten() for part in flow.encode(row.view_as(x))])

    jacobian = torch.autograd.functional.jacobian(latents, x.flatten())
    prior = torch.distributions.Normal(0, 1).log_prob(latents(x.flatten())).sum()
    expected = (prior + jacobian.slogdet().logabsdet).item()
    assert flow(x).item() == pytest.approx(expected, 1e-6, 1e-6)  # the axes were set in float32
    return x


class Additive(nn.Module):
    def __init__(self, channels, network):
        super().__init__()
        self.network = network

    def forward(self, x, sign=1):
        kept, changed = x.chunk(2, 1)
        shift = self.network(kept).chunk(2, 1)[0]
        return torch.cat([kept, changed + sign * shift], 1), torch.zeros_like(x[:, 0])

    def inverse(self, y):
        return self(y, -1)[0]


USERS = {
    "width": lambda: {"width": nni.choice("width", [16, 32])},
    "depth": lambda: {"depth": nni.choice("depth", [1, 2, 3])},
    "couplings": lambda: {"couplings": {"additive": Additive, "affine": AffineCoupling}},
    "masks": lambda: {
        "masks": {
            "rows": lambda step, shape: torch.arange(shape[1])[:, None] % 2 == step % 2,
            "columns": lambda step, shape: torch.arange(shape[2]) % 2 == step % 2,
        }
    },
    "operations": lambda: {
        "operations": {"gelu": lambda _: nn.GELU(), "tanh": lambda _: nn.Tanh()}
    },
}


@pytest.mark.parametrize("kind", [GlowSpace, AdaptiveGlowSpace])
@pytest.mark.parametrize("what", USERS)
def test_a_users_choices_are_searched_and_give_exact_members(kind, what, perturb):
    strategy = searched(kind(SHAPE, **SIZES | USERS[what]()), NADS(2))
    before = kind(SHAPE, **SIZES).simplify()
    assert {k: list(c.values) for k, c in before.items()} != strategy.distribution.values
    for warm_start in (True, False):
        (member,) = strategy.ensemble(1, warm_start=warm_start).members
        assert member.is_initialized
        x = assert_exact(member := perturb(member.cpu().double(), 0.05))
        torch.testing.assert_close(member.decode([part.z for part in member.encode(x)]), x)


@pytest.mark.parametrize("options", [{}, USERS["couplings"]()], ids=["relaxed", "couplings"])
def test_every_draw_of_a_search_is_an_exact_density(options, perturb):
    search = searched(AdaptiveGlowSpace(SHAPE, **SIZES | options), NADS(1)).oneshot_module
    perturb(search.double(), 0.05).sampler.logits.data.zero_()
    with using_draws(search._draw(temperature=2.0, is_warm=True)[0], search._layers):
        assert_exact(search.model)


def test_darts_relaxes_the_adaptive_space_exactly(perturb):
    space = searched(AdaptiveGlowSpace(SHAPE, **SIZES), DARTS()).supernet
    assert space.is_initialized
    assert_exact(perturb(space.double(), 0.05))


@pytest.mark.skipif(build.kernel() is None, reason="no kernel")
def test_the_kernel_gives_the_logits_the_plain_gradient(perturb, monkeypatch):
    calls, call = [], compiled.Job.call
    monkeypatch.setattr(compiled.Job, "call", lambda *a: calls.append(a[1]) or call(*a))
    search = searched(AdaptiveGlowSpace(SHAPE, **SIZES), NADS(3)).oneshot_module
    assert "steps_backward" in calls  # which nobody asked for
    perturb(search, 0.05).sampler.logits.data.zero_()
    x, gradients = torch.rand(4, *SHAPE), []
    for kernel in (True, False):
        search.model.accelerate(kernel=kernel)
        torch.manual_seed(0)
        total = search.log_likelihoods(x, search.sampler.relaxed(3, 2.0)).sum()
        gradients += torch.autograd.grad(total, search.sampler.logits)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_pixel_map_follows_the_data():
    photos = (0.5 + 0.1 * torch.randn(64, 1, 1, 1) + 0.01 * torch.randn(64, *SHAPE)).clamp(0, 1)
    on_black = (photos * 256).floor() * (torch.rand(64, *SHAPE) < 0.4) / 256
    found = [
        searched(AdaptiveGlowSpace(SHAPE, **SIZES), NADS(2), x).distribution.probabilities["pixels"]
        for x in (photos, on_black + torch.rand(64, *SHAPE) / 256)
    ]
    assert found[0]["equalisation"] < 0.1 and found[1]["equalisation"] > 0.9


def test_time_decides_between_candidates_that_fit_alike(monkeypatch):
    clock = [0.0]  # which only the model moves

    class Taking(nn.Module):
        def __init__(self, seconds):
            super().__init__()
            self.seconds = seconds

        def forward(self, x):
            clock[0] += self.seconds
            return x

    class Space(ModelSpace):
        def __init__(self):
            super().__init__()
            self.layer = LayerChoice({"slow": Taking(0.04), "fast": Taking(0.01)}, label="layer")
            self.mean = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return -(self.layer(x) - self.mean).square().flatten(1).sum(1)

    monkeypatch.setattr("nni_nads.search.timing.perf_counter", lambda: clock[0])
    timed = searched(Space(), NADS(time_weight=0.1, arc_learning_rate=0.2), epochs=4)
    assert timed.distribution.probabilities["layer"]["fast"] > 0.9
    slow, fast = timed.oneshot_module.doublings[0].tolist()
    assert slow - fast == pytest.approx(2, abs=0.15)
