"""The evaluators, labels and inputs that DARTS takes, and an objective of one's own."""

import pytest
import torch
import torch.nn.functional as F
from nni.nas.evaluator.pytorch import (
    Classification,
    DataLoader,
    Lightning,
    LightningModule,
    Regression,
    Trainer,
)
from nni.nas.experiment import NasExperiment, NasExperimentConfig
from nni.nas.nn.pytorch import LayerChoice, ModelSpace
from nni.nas.strategy import Random, RegularizedEvolution
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback
from torch import nn

from nni_nads import NADS, DensityEstimation, Ensemble, NadsError
from nni_nads.search.likelihood import Likelihood
from search_spaces.features import VectorSpace

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {
    "logger": False, "enable_checkpointing": False, "enable_progress_bar": False,
    "enable_model_summary": False, "accelerator": "cpu",
}  # fmt: skip


class Own(LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def training_step(self, batch, batch_idx):
        *inputs, y = batch
        loss = self.loss(self.model(*inputs), y)
        self.log("loss", loss.mean().item())
        return {"loss": loss}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def loaders(*columns):
    loader = DataLoader(list(zip(*columns, strict=True)), batch_size=32, shuffle=True)
    return {"train_dataloaders": loader, "val_dataloaders": loader}


def own(loss, *columns):
    return Lightning(Own(loss), Trainer(max_epochs=6, **QUIET), **loaders(*columns))


class Bend(ModelSpace):
    def __init__(self, outputs=1):
        super().__init__()
        self.bend = LayerChoice({"line": nn.Identity(), "hinge": nn.ReLU()}, label="bend")
        self.head = nn.Linear(1, outputs)

    def forward(self, x):
        return self.head(self.bend(x))


WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


def each(logits, y):
    return -logits.log_softmax(1).gather(1, y[:, None])[:, 0]


@pytest.mark.parametrize(
    ("loss", "truth"),
    [
        (F.cross_entropy, each),
        (each, each),
        (nn.CrossEntropyLoss(reduction="sum"), lambda z, y: len(y) * each(z, y)),
        (nn.CrossEntropyLoss(WEIGHTS), lambda z, y: each(z, y) * WEIGHTS[y] / WEIGHTS[y].mean()),
        (nn.CrossEntropyLoss(ignore_index=0), lambda z, y: each(z, y) * (y > 0) * 1.5),
        (
            lambda z, y: 3 * F.cross_entropy(z, y) + 0.5 * F.mse_loss(z, 0 * z) + z.max(),
            lambda z, y: 3 * each(z, y) + 0.5 * z.square().mean(1) + z.max(),
        ),
        (lambda z, y: (F.l1_loss(z, z + 9), F.cross_entropy(z, y))[1], each),  # only watched
    ],
)
def test_a_steps_loss_is_split_among_its_examples(loss, truth):
    module, x, y = Own(loss), torch.randn(6, 3, requires_grad=True), torch.arange(6) % 3
    module.set_model(nn.Identity())
    found, expected = -Likelihood(module)((x, y)), truth(x, y)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v[1], x) for v in (found, expected)))


def test_the_search_and_the_members_follow_ones_own_step(search):
    x = torch.randn(256, 1)
    y = (x[:, 0] > 0.5).long()
    flipped = own(lambda logits, y: F.cross_entropy(logits, 1 - y), x, y)
    search(Bend(2), flipped, strategy := NADS())
    for logits in (strategy.supernet(x), strategy.ensemble(1).predict(x).probabilities):
        assert (logits.argmax(1) == 1 - y).float().mean() > 0.9


def test_a_loss_that_cannot_be_split_says_what_is_needed(search):
    x = torch.randn(32, 1)
    with pytest.raises(NadsError, match=r"Own makes one loss.*shape \(batch,\)"):
        search(Bend(), own(lambda y_hat, y: (y_hat - y).square().mean(), x, x), NADS())
    with pytest.raises(NadsError, match="has no training_step"):
        Likelihood(LightningModule())


def test_a_loss_for_each_example_searches_and_trains_members(search):
    x = torch.randn(256, 1)
    evaluator = own(lambda y_hat, y: (y_hat - y).square()[:, 0], x, 2 * x.relu())
    assert search(Bend(), evaluator, strategy := NADS(arc_learning_rate=0.2)) == {"bend": "hinge"}
    assert (strategy.ensemble(1).predict(x).mean - 2 * x.relu()).abs().mean() < 0.1


def test_regression_finds_the_same_in_any_unit(search, tmp_path):
    def searched(unit):
        torch.manual_seed(0)
        x, space, strategy = torch.randn(256, 1), Bend(), NADS(arc_learning_rate=0.1)
        for weight in space.parameters():
            weight.data *= unit
        y = unit * (2 * x.relu() + 0.2 * torch.randn_like(x))
        evaluator = Regression(learning_rate=0.1 * unit, max_epochs=6, **loaders(x, y), **QUIET)
        search(space, evaluator, strategy)
        return strategy, strategy.distribution.probabilities["bend"]["hinge"]

    (strategy, chance), (_, in_thousands) = searched(1), searched(1000)
    assert chance > 0.9 and in_thousands == pytest.approx(chance, abs=0.01)
    (ensemble := strategy.ensemble(2)).save(tmp_path)
    x = torch.tensor([[-1.0], [1.0]])
    outputs = torch.stack([member(x) for member in ensemble.members]).detach()
    expected = outputs.mean(0), (outputs[0] - outputs[1]).square() / 4
    torch.testing.assert_close(tuple(Ensemble.load(tmp_path, Bend()).predict(x)), expected)


def classification(*columns):
    options = {"num_classes": 2, "learning_rate": 0.05, "max_epochs": 4}
    return Classification(**options, **loaders(*columns), **QUIET)


def test_a_label_for_each_pixel(search):
    class Segmenter(ModelSpace):
        def __init__(self):
            super().__init__()
            sizes = {f"{k}x{k}": nn.Conv2d(1, 2, k, padding="same") for k in (1, 3)}
            self.reach = LayerChoice(sizes, label="reach")

        def forward(self, x):
            return self.reach(x)

    x = torch.randn(256, 1, 6, 6)
    masks = (F.avg_pool2d(x, 3, 1, 1)[:, 0] > 0).long()
    strategy = NADS()
    assert search(Segmenter(), classification(x, masks), strategy) == {"reach": "3x3"}
    seen = strategy.ensemble(2).predict(x)
    assert seen.probabilities.shape == (256, 2, 6, 6) and seen.uncertainty.shape == masks.shape


class Pair(Bend):
    def forward(self, pair):
        return super().forward(pair[0] + pair[1])


class Two(Bend):
    def forward(self, a, b):
        return super().forward(a + b)


@pytest.mark.parametrize("space", [Pair, Two])
def test_a_model_of_several_inputs(search, tmp_path, space):
    a, b = torch.randn(2, 128, 1)
    y = (a + b > 0).long()[:, 0]
    pairs = list(zip(a, b, strict=True))
    evaluator = classification(pairs, y) if space is Pair else own(F.cross_entropy, a, b, y)
    search(space(2), evaluator, strategy := NADS())
    strategy.ensemble(2).save(tmp_path)
    ensemble = Ensemble.load(tmp_path, space(2))
    seen = ensemble.predict((a, b)).probabilities
    assert (seen.argmax(1) == y).float().mean() > 0.9
    labelled = ((a, b), y) if space is Pair else (a, b, y)
    assert torch.equal(ensemble.predict(labelled).probabilities, seen)
    assert ensemble.predict(evaluator.train_dataloaders).probabilities.shape == (128, 2)


@pytest.mark.parametrize("estimator", ["relaxed", "hard"])
def test_an_objective_of_ones_own(search, estimator):
    x, shapes = torch.randn(128, 1), set()

    def least_likely(log_likelihoods):
        shapes.add(tuple(log_likelihoods.shape))
        return -log_likelihoods.mean(0)

    class Fixed(Bend):
        def forward(self, x):
            return -(self.bend(x) - x).square()[:, 0] + 0 * self.head(x)[:, 0]

    def best(**options):
        evaluator = Lightning(DensityEstimation(), Trainer(max_epochs=4, **QUIET), **loaders(x))
        return search(Fixed(), evaluator, NADS(estimator=estimator, **options))["bend"]

    assert (best(), best(objective=least_likely), shapes) == ("line", "hinge", {(4, 32)})
    with pytest.raises(NadsError, match="variance_weight"):
        NADS(objective=least_likely, variance_weight=2)


@pytest.mark.parametrize(
    "strategy", [Random, lambda: RegularizedEvolution(population_size=2, sample_size=1)]
)
def test_nnis_multi_trial_strategies_train_every_model(search, tmp_path, strategy):
    steps = {}

    def count(trainer, module, *_):
        steps[module.model] = steps.get(module.model, 0) + 1

    # It stops each model after its second epoch, unless it remembers an earlier model.
    callbacks = [EarlyStopping("val_loss", 1e9, 1), LambdaCallback(on_train_batch_end=count)]
    trainer = Trainer(max_epochs=5, callbacks=callbacks, **QUIET)
    evaluator = Lightning(DensityEstimation(), trainer, **loaders(torch.randn(64, 4)))
    config = NasExperimentConfig("sequential", "simplified", "local")
    config.experiment_working_directory = str(tmp_path)
    config.execution_engine.max_model_count = 3
    experiment = NasExperiment(VectorSpace((4,), depth=1), evaluator, strategy(), config)
    try:
        experiment.run()
    finally:
        experiment.stop()
    assert list(steps.values()) == [4, 4, 4]
