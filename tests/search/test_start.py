"""The start from untrained networks: its proxies against closed forms, and where it steps aside."""

import math

import pytest
import torch
from nni.nas.evaluator.pytorch import Classification, DataLoader
from nni.nas.hub.pytorch import NasBench201
from nni.nas.nn.pytorch import LayerChoice, ModelSpace
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import TensorDataset

from nni_nads import NADS
from nni_nads.search.distribution import ArchitectureDistribution
from nni_nads.search.proxies import proxies
from nni_nads.search.start import has_untrained_candidates
from search_spaces.glow import AdaptiveGlowSpace, GlowSpace

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}


class Block(nn.Module):
    def __init__(self, shortcuts, candidates, label="branch"):
        super().__init__()
        self.shortcuts, self.branch = shortcuts, LayerChoice(candidates, label=label)

    def forward(self, x):
        return self.shortcuts * x + self.branch(x)


class Chain(ModelSpace):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.Sequential(*layers())

    def forward(self, x):
        return self.layers(x)


def scored(shortcuts, layer, x):
    space = NADS().mutate_model(Chain(lambda: [Block(shortcuts, [layer, nn.Linear(4, 4)])]))
    return proxies(space, lambda: space(x.requires_grad_()))


def rotation():
    """A linear layer whose Jacobian has nothing on its diagonal."""
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = torch.eye(4).roll(1, 0)
    return layer


@pytest.mark.parametrize(("shortcuts", "expected"), [(0, 0), (0.5, 0.5), (1, 1), (4, 0.25)])
def test_trainability_is_the_gain_of_the_direct_path(shortcuts, expected):
    found = scored(shortcuts, rotation(), torch.randn(4000, 4))
    assert found.trainability == pytest.approx(expected, abs=0.03)
    assert found.weights == 16  # the other candidate did not run


def test_a_block_that_only_copies_is_not_residual():
    assert scored(0, nn.Identity(), torch.randn(64, 4)).trainability == 0


def test_the_entropies_count_the_axes_in_use():
    narrow = nn.Linear(4, 4, bias=False)
    narrow.weight.data = torch.diag(torch.tensor([1.0, 1.0, 0.0, 0.0]))
    found = scored(0, narrow, torch.cat([torch.eye(4), -torch.eye(4)]))
    assert found.expressivity == pytest.approx(math.log(2))
    assert found.progressivity == pytest.approx(math.log(2) - math.log(4))


def test_naswot_and_swap_read_the_patterns_of_signs():
    x = torch.tensor([[1.0, 1.0, -1.0, 1.0], [1.0, -1.0, -1.0, -1.0]])
    found = scored(0, nn.ReLU(), x)
    assert found.naswot == pytest.approx(math.log(4 * 4 - 2 * 2))  # they agree on two units of four
    assert found.swap == 3


def classification(x, y, batches, rate=0.01, **options):
    loader = DataLoader(TensorDataset(x, y), batch_size=16)
    data = {"train_dataloaders": loader, "val_dataloaders": loader}
    options = {"enable_checkpointing": False, **QUIET, **options}
    return Classification(
        learning_rate=rate, num_classes=2, max_steps=2 * batches, **data, **options
    )


def test_on_nas_bench_201_it_starts_at_a_residual_cell_of_convolutions(search):
    x, strategy = torch.randn(16, 3, 8, 8), NADS(8, arc_learning_rate=0, warmup=1)
    best = search(NasBench201(8, 1, 2), classification(x, (x[:, 0, 0, 0] > 0).long(), 25), strategy)
    assert best.pop("cell/0_3") == "skip_connect"
    assert sum(operation.startswith("conv") for operation in best.values()) >= 4
    chances = [p for row in strategy.distribution.probabilities.values() for p in row.values()]
    assert min(chances) > 0.003


def layers(count=7):
    def block(k):
        wide = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
        return LayerChoice({"wide": wide, "copy": nn.Identity(), "tanh": nn.Tanh()}, label=f"b{k}")

    return Chain(lambda: [nn.Linear(4, 4), *map(block, range(count)), nn.Linear(4, 2)])


def started(search, space, strategy, batches=25, **options):
    x = torch.randn(64, 4)
    search(space, classification(x, (x[:, 0] > 0).long(), batches, **options), strategy)
    return strategy.oneshot_module.sampler.log_prior


def test_it_steps_aside_for_a_prior_a_small_space_a_short_search_and_an_identity(search):
    assert started(search, layers(), NADS()).std() > 0.5
    assert started(search, layers(), NADS(prior=ArchitectureDistribution({}))).std() < 1e-4
    assert started(search, layers(3), NADS()).std() < 1e-4
    assert started(search, layers(), NADS(), batches=5).std() < 1e-4
    for flow in (GlowSpace, AdaptiveGlowSpace):
        assert not has_untrained_candidates(NADS().mutate_model(flow((1, 4, 4), depth=1)))


def test_the_data_overturn_a_wrong_start(search):
    class Blind(nn.Module):
        """It has the most weights and the most varied patterns, and ignores its input."""

        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 4))

        def forward(self, x):
            return 0.1 * self.net(torch.randn_like(x))

    def parts():
        yield LayerChoice({"blind": Blind(), "copy": nn.Identity()}, label="first")
        yield from (Block(1, [nn.Linear(4, 4), nn.Tanh(), nn.ReLU()], f"b{k}") for k in range(6))
        yield nn.Linear(4, 2)

    strategy = NADS(arc_learning_rate=0.1)
    start = started(search, Chain(parts), strategy, batches=160)
    assert start[0, 0].exp() > 0.9
    assert strategy.distribution.mode["first"] == "copy"


def test_a_resumed_search_keeps_its_start(search, tmp_path):
    saving = {
        "enable_checkpointing": True,
        "callbacks": [ModelCheckpoint(tmp_path, save_last=True)],
    }
    start = started(search, layers(), NADS(), batches=28, **saving)
    evaluator = classification(torch.randn(16, 4), torch.zeros(16).long(), 30)
    evaluator.fit_kwargs = {"ckpt_path": tmp_path / "last.ckpt"}
    search(layers(), evaluator, strategy := NADS())
    assert torch.equal(strategy.oneshot_module.sampler.log_prior, start)
