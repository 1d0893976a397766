"""Sizes, depths, cells and NNI's hub. The truth is the model that NNI builds for a draw."""

import nni
import pytest
import torch
from nni.mutable import ExpressionConstraint, ensure_frozen
from nni.nas.evaluator.pytorch import Classification, DataLoader
from nni.nas.hub import pytorch as hub
from nni.nas.hub.pytorch.modules import AutoActivation
from nni.nas.nn import pytorch as nas
from nni.nas.nn.pytorch import Cell, InputChoice, LayerChoice, ModelSpace, MutableLinear, Repeat
from nni.nas.space import model_context
from torch import nn
from torch.utils.data import TensorDataset

from nni_nads import NADS, NadsError
from nni_nads.search.sampler import using_draws

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Stack(ModelSpace):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.Sequential(*layers())

    def forward(self, x):
        return self.layers(x)


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Power(nas.ParametrizedModule):
    def __init__(self, exponent):
        super().__init__()
        self.exponent, self.scale = exponent, nn.Parameter(torch.rand(()))

    def forward(self, x):
        return self.scale * x**self.exponent


def widths():
    a, b = nni.choice("a", [3, 6]), nni.choice("b", [2, 4, 5])
    yield MutableLinear(8, a + b, bias=nni.choice("bias", [True, False]))
    yield nas.MutableBatchNorm1d(a + b, affine=False)
    yield nas.MutableLayerNorm(a + b)
    yield Power(nni.choice("exponent", [1, 2]))
    yield MutableLinear(a + b, 4)
    yield MutableLinear(4, 2)


def kernels():
    width, size = nni.choice("width", [2, 4]), nni.choice("size", [1, 3, 5])
    yield nn.Unflatten(1, (1, 2, 4))
    yield nas.MutableConv2d(1, width, nni.choice("bar", [(1, 3), (3, 1)]), padding="same")
    yield nas.MutableConv2d(
        width, width, size, nni.choice("stride", [1, 2]), size // 2, groups=width
    )
    yield nas.MutableBatchNorm2d(width)
    yield Apply(lambda x: x.mean((2, 3)))
    yield MutableLinear(width, 2)


def sequences():
    width = nni.choice("width", [4, 8])
    yield nn.Unflatten(1, (4, 2))
    yield Apply(lambda x, gru: gru(x)[0], nas.MutableGRU(2, width, batch_first=True))
    attention = nas.MutableMultiheadAttention(width, nni.choice("heads", [1, 2]), batch_first=True)
    yield Apply(lambda x, attend: attend(x, x, x)[0].mean(1), attention)
    yield MutableLinear(width, 2)


def depths():
    def block(i):
        return LayerChoice([nn.Linear(8, 8), nn.Tanh()], label=f"block{i}")

    return Repeat(block, (0, 3), label="depth"), nn.Linear(8, 2)


def tied():
    yield LayerChoice([nn.Linear(8, 1), nn.Linear(8, 16)], label="hidden")  # 1 would broadcast
    yield LayerChoice([nn.ReLU(), nn.Tanh()], label="free")
    yield LayerChoice([nn.Linear(1, 2), nn.Linear(16, 2)], label="hidden")


def cell_by_input():
    operations = {
        "linear": lambda node, k, source: nn.Linear(4 if source else 8, 4),
        "cut": lambda node, k, source: Apply(lambda x: x[:, :4] * (k + 1)),
    }
    return Cell(operations, 3, 2, label="cell"), nn.Linear(12, 2)


def loose_ends():
    cell = Cell([nn.Linear(4, 4), nn.Tanh()], 3, merge_op="loose_end", label="cell")
    width = 4 * len(cell.output_node_indices)
    return nn.Linear(8, 4), cell, nn.BatchNorm1d(width), nn.Linear(width, 2)


def time_first():
    yield Apply(lambda x: x.T[..., None].repeat(2, 1, 2))  # 16 steps, as two copies have examples
    yield LayerChoice([nn.Linear(2, 2), Apply(lambda x: x.cumsum(0))], label="step")
    yield Apply(lambda x: x.mean(0))


def in_place():
    yield nn.Linear(8, 2)
    yield LayerChoice([nn.ReLU(inplace=True), nn.Identity()], label="act")


def activations():
    yield nn.Linear(8, 2)
    yield AutoActivation(1, ["UnaryTanh", "UnaryMul"], ["BinaryAdd", "BinaryMul"], label="act")


def many_inputs():
    pick = InputChoice(14, 5, label="inputs")  # 2,002 sets
    return Apply(lambda x, pick: pick([x * k for k in range(14)]), pick), nn.Linear(8, 2)


def classification(x, y, steps, rate=0.02, batch_size=8, classes=2):
    loader = DataLoader(TensorDataset(x, y), batch_size=batch_size)
    options = {
        "train_dataloaders": loader,
        "val_dataloaders": loader,
        "accelerator": "cpu",
        **QUIET,
    }
    return Classification(learning_rate=rate, num_classes=classes, max_steps=2 * steps, **options)


def drawn(strategy, x, count):
    """Architectures, each with the log-likelihoods that a step of the search finds for it."""
    module = strategy.oneshot_module.eval()
    module.training_module.log = lambda *args, **kwargs: None
    draws, _ = module.sampler.discrete(count)
    with torch.no_grad():
        rows = module.log_likelihoods((x, torch.zeros(len(x), dtype=torch.long)), draws)
    for m, row in enumerate(rows):
        yield {k: module.sampler.values[k][draw.hard[m]] for k, draw in draws.items()}, row


def rebuilt(build, architecture, weights):
    """NNI's own model. After loose ends it is narrower, and takes the first of the weights."""
    with model_context(architecture):
        model = build()
    for target, given in zip(model.state_dict().values(), weights.values(), strict=True):
        target.copy_(given[tuple(map(slice, target.shape))])
    return model.eval()


SPACES = [widths, kernels, sequences, depths, tied, cell_by_input, loose_ends]
AWKWARD = [time_first, in_place, activations, many_inputs]


@pytest.mark.parametrize("estimator", ["relaxed", "hard"])
@pytest.mark.parametrize("layers", SPACES + AWKWARD)
def test_the_supernet_under_a_draw_is_the_model_that_nni_builds(search, layers, estimator):
    x, strategy = torch.randn(8, 8), NADS(2, estimator=estimator, warmup=0)
    search(Stack(layers), classification(x, (x[:, 0] > 0).long(), 3), strategy)
    for architecture, found in drawn(strategy, x, 8):
        frozen = strategy.supernet.freeze(architecture).eval()
        model = rebuilt(lambda: Stack(layers), architecture, frozen.state_dict())
        torch.testing.assert_close(frozen(x), model(x))
        torch.testing.assert_close(found, model(x).log_softmax(1)[:, 0])
    for label, probabilities in strategy.distribution.probabilities.items():
        assert len(set(probabilities.values())) > 1 or label.startswith(("block", "cell/")), label


def test_a_smaller_layer_has_the_first_channels_and_the_kernels_centre():
    def layers():
        return [nas.MutableConv2d(1, nni.choice("width", [2, 4]), nni.choice("size", [3, 5]))]

    space = NADS().mutate_model(Stack(layers))
    large, small = (space.freeze({"width": w, "size": k}).layers[0] for w, k in [(4, 5), (2, 3)])
    assert torch.equal(small.weight, large.weight[:2, :, 1:4, 1:4])
    assert sum(p.numel() for p in space.parameters()) == 4 * 25 + 4


def test_a_cell_of_loose_ends_is_as_wide_as_the_frozen_one():
    def layers():
        return [Cell([nn.Linear(4, 4), nn.Tanh()], 3, merge_op="loose_end", label="cell")]

    strategy, x, seen = NADS(), torch.randn(2, 4), set()
    space = strategy.mutate_model(Stack(layers))
    for _ in range(30):
        draws, _ = strategy._sampler.discrete(1)
        architecture = {k: strategy.distribution.values[k][d.hard[0]] for k, d in draws.items()}
        with using_draws(draws, [m for m in space.modules() if hasattr(m, "draws")]):
            seen.add(width := space(x).shape[1])
        assert width == Stack(layers).freeze(architecture)(x).shape[1]
    assert seen == {4, 8, 12}


def test_it_finds_the_kernel_and_the_depth_that_the_labels_need(search):
    # The label is whether the signal rises from 3 places left of the centre to 3 places right.
    def layers():
        size = nni.choice("size", [1, 3, 7])
        yield nas.MutableConv1d(1, 2, size, padding=size // 2)
        yield Apply(lambda x: x[:, :, 3])
        yield Repeat(nn.Dropout(0.5), (0, 2), label="depth")

    x = torch.randn(256, 1, 7)
    evaluator = classification(x, (x[:, 0, 6] > x[:, 0, 0]).long(), 80, 0.1, batch_size=64)
    strategy = NADS(arc_learning_rate=0.1)
    assert search(Stack(layers), evaluator, strategy) == {"size": 7, "depth": 0}
    assert strategy.distribution.log_prob({"size": 7, "depth": 0}).exp() > 0.7


def test_it_finds_the_tied_width_and_still_relaxes_the_rest(search):
    x, strategy = torch.randn(512, 8), NADS(arc_learning_rate=0.1)
    evaluator = classification(x, (x[:, 0] * x[:, 1] > 0).long(), 80, 0.05, batch_size=128)
    assert search(Stack(tied), evaluator, strategy)["hidden"] == 1  # one unit cannot learn XOR
    assert strategy.oneshot_module._hard_labels == {"hidden"}


TWO = ["skip_connect", "sep_conv_3x3"]
HUB = {
    "NasBench201": lambda: hub.NasBench201(4, 1),
    "DARTS": lambda: hub.DARTS(width=2, num_cells=3),
    "ENAS": lambda: hub.NDS(TWO, "loose_end", 3, 2, 3, "cifar"),  # as NASNet and AmoebaNet are
    "widths and depths": lambda: hub.NDS(TWO, "all", 1, (2, 4), (6, 7), "cifar"),
    "ProxylessNAS": lambda: hub.ProxylessNAS(10, base_widths=(8,) * 9),
    "MobileNetV3": lambda: hub.MobileNetV3Space(
        10, (8,) * 6, (1.0, 2.0), (1.0, 2.0), ("none", "optional", "force"), (1, 2),
        stride=(2, 1, 2, 1, 1, 1), activation=("relu",) * 6,
    ),
    "ShuffleNet": lambda: hub.ShuffleNetSpace(10),
    "AutoFormer": lambda: hub.AutoFormer((8, 16), (1.0, 2.0), (1, 2), (1, 2), 8, 4, num_labels=10),
}  # fmt: skip


@pytest.mark.parametrize("name", HUB)
def test_a_hub_space_searches_and_a_member_starts_as_the_supernet_ran(search, name):
    x, strategy = torch.randn(4, 3, 8, 8), NADS(2, estimator="hard")
    search(HUB[name](), classification(x, torch.arange(4), 1, classes=10), strategy)
    [(architecture, found)] = drawn(strategy, x, 1)
    member = strategy._supernet.inheriting(architecture).eval()
    torch.testing.assert_close(found, member(x).log_softmax(1)[:, 0])
    torch.testing.assert_close(member(x), rebuilt(HUB[name], architecture, member.state_dict())(x))


def test_a_hub_stage_may_be_one_cell_deep(search):
    x, strategy = torch.randn(4, 3, 8, 8), NADS(4)
    space = hub.NDS(TWO[:1], "loose_end", 2, 2, (3, 6), "cifar")
    search(space, classification(x, torch.arange(4), 2, classes=10), strategy)
    assert strategy.distribution.probabilities["depth"][3] != 0.5
    assert strategy._supernet.inheriting(strategy.distribution.mode | {"depth": 3})(x).shape == (
        4,
        10,
    )


class ReadsItsChoice(ModelSpace):
    def __init__(self, choice):
        super().__init__()
        self.act = LayerChoice([nn.ReLU(), nn.Tanh()], label="act")
        self.value = ensure_frozen(self.add_mutable(choice))


@pytest.mark.parametrize(
    ("space", "named"),
    [
        (lambda: ReadsItsChoice(nni.choice("rate", [0.1, 0.2])), "rate"),
        (lambda: ReadsItsChoice(nni.uniform("share", 0, 1)), "share"),
        (
            lambda: ReadsItsChoice(ExpressionConstraint(nni.choice("n", [1, 2]) < 2, label="cap")),
            "cap",
        ),
        (lambda: hub.NasBench101(4, 1, 1), "cell/final"),
        (lambda: Stack(lambda: [InputChoice(40, 20, label="half")]), "half"),
        (
            lambda: Stack(lambda: [nas.MutableConv2d(4, 4, 1, groups=nni.choice("g", [1, 3]))]),
            "'g': 3",
        ),
        (lambda: Stack(lambda: [nn.Tanh()]), "no choice"),
        (lambda: NADS().mutate_model(Stack(tied)), "Build a new one"),
    ],
)
def test_what_cannot_be_searched_is_refused_by_name(space, named):
    with pytest.raises(NadsError, match=named):
        NADS().mutate_model(space())


def test_a_draw_that_cannot_run_is_named(search):
    x, y = torch.randn(8, 8), torch.zeros(8, dtype=torch.long)
    with pytest.raises(NadsError, match=r"'hidden'.*batched=False"):
        search(Stack(tied), classification(x, y, 1), NADS(batched=True))
    for estimator in ("relaxed", "hard"):
        untied = Stack(lambda: [next(tied()), nn.Linear(16, 2)])
        with pytest.raises(NadsError, match=r"does not run with \{'hidden': 0\}"):
            search(untied, classification(x, y, 5), NADS(estimator=estimator))
