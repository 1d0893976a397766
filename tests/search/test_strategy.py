"""NADS inside NNI's own `NasExperiment`, on spaces with a known answer."""

import pytest
import torch
from nni.nas.evaluator.pytorch import Classification, DataLoader, Lightning, Trainer
from nni.nas.nn.pytorch import InputChoice, LayerChoice, ModelSpace
from nni.nas.strategy import DARTS
from torch import nn
from torch.utils.data import TensorDataset

from nni_nads import NADS, DensityEstimation, NadsError
from nni_nads.errors import DivergedError
from nni_nads.search.distribution import ArchitectureDistribution
from nni_nads.search.drawing import Members
from nni_nads.search.supernet import Mutation, Supernet
from search_spaces.glow import GlowSpace

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Shift(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x - self.by


class Shifts(ModelSpace):
    """A unit Gaussian about a chosen mean."""

    def __init__(self, means=(-2.0, 0.0, 1.0, 3.0)):
        super().__init__()
        self.shift = LayerChoice([Shift(mean) for mean in means], label="mean")
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return -0.5 * self.shift(x).square().sum(1) + 0 * self.unused


def density(x, epochs, module=None):
    loader = DataLoader(TensorDataset(x), batch_size=16)
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", **QUIET)
    return Lightning(module or DensityEstimation(), trainer, loader, loader)


@pytest.mark.parametrize("estimator", ["relaxed", "hard"])
def test_finds_the_best_operation(search, estimator):
    strategy = NADS(estimator=estimator, arc_learning_rate=0.1, final_temperature=0.3)
    best = search(Shifts(), density(1 + torch.randn(160, 4), 15), strategy)
    assert best == strategy.distribution.mode == {"mean": 2}
    assert strategy.distribution.probabilities["mean"][2] > 0.8
    assert strategy.supernet(torch.ones(1, 4)) == 0
    assert strategy.oneshot_module.trainer.callback_metrics["temperature"] == pytest.approx(0.3)


def test_a_candidate_that_blows_up_loses_and_the_rest_are_still_ranked(search):
    strategy = NADS(8, estimator="hard", arc_learning_rate=0.1)
    space = Shifts((1e11, 0.0, 0.0, 1.0, 0.0))  # the square of its log-likelihood overflows
    search(space, density(1 + torch.randn(160, 150), 10), strategy)
    assert strategy.distribution.probabilities["mean"][3] > 0.8


def test_members_take_the_draws_of_least_loss():
    supernet = Supernet(Shifts((-9.0, 9.0, 1.0, 0.0)), Mutation().mutate_model)
    uniform = ArchitectureDistribution(supernet.values)

    def means(loss):
        return {
            Members(supernet, uniform, [k], loss=loss).architectures[0]["mean"] for k in range(12)
        }

    assert means(None) == {0, 1, 2, 3}
    assert means(lambda model: -model(torch.ones(1, 1)).item()) <= {2, 3}


def test_with_a_prior_it_finds_the_posterior(search):
    prior = ArchitectureDistribution({"mean": range(4)}, {"mean": [0.0, 2.0, 0.0, 1.0]})
    options = {"estimator": "hard", "variance_weight": 0, "unit": "nats"}
    strategy = NADS(16, prior=prior, prior_weight=0.5, **options)
    search(Shifts(), density(torch.ones(160, 1), 20), strategy)
    log_likelihoods = -0.5 * (1 - torch.tensor([-2.0, 0.0, 1.0, 3.0])) ** 2
    posterior = (torch.tensor([0.0, 2.0, 0.0, 1.0]) + log_likelihoods / 0.5).softmax(0)
    found = list(strategy.distribution.probabilities["mean"].values())
    assert found == pytest.approx(posterior.tolist(), abs=0.05)


def test_a_prior_of_another_space_is_refused():
    prior = ArchitectureDistribution({"mean": range(3)})
    with pytest.raises(NadsError, match=r"prior has the candidates \[0, 1, 2\] for 'mean'"):
        NADS(prior=prior).mutate_model(Shifts())


def test_the_variance_term_favours_agreement(search):
    # Both means fit equally well, so only the variance gives a reason to settle on one.
    def entropy(variance_weight):
        strategy = NADS(8, variance_weight=variance_weight, estimator="hard", arc_learning_rate=0.1)
        x = torch.tensor([[1.0], [-1.0]]).repeat(80, 1)
        search(Shifts((-1.0, 1.0)), density(x, 10), strategy)
        return strategy.distribution.entropy()

    assert entropy(0) > 0.6 > 0.3 > entropy(1)


def test_the_entropy_floor_holds_the_logits_back(search):
    def entropy(floor):
        strategy = NADS(entropy_floor=floor, estimator="hard", arc_learning_rate=0.1)
        search(Shifts((0.5, 1.0)), density(1 + torch.randn(160, 4), 5), strategy)
        return strategy.distribution.entropy()

    assert entropy(0.6) > 0.5 > 0.3 > entropy(0)


@pytest.mark.parametrize("strategy", [NADS, DARTS])
def test_stands_where_darts_stands(search, strategy):
    space = GlowSpace((1, 4, 4), levels=1, depth=1, width=4)
    best = search(space, density(torch.rand(32, 1, 4, 4), 1), strategy())
    assert GlowSpace((1, 4, 4), levels=1, depth=1, width=4).contains(best)


class Columns(ModelSpace):
    def __init__(self, norm, reduction):
        super().__init__()
        self.pick = InputChoice(4, 2, reduction, label="columns")
        inner = LayerChoice([nn.Identity(), nn.Tanh()], label="inner")
        self.act = LayerChoice({"dead": nn.Threshold(99, 0), "alive": inner}, label="act")
        width = 2 if reduction == "concat" else 1
        self.head = nn.Sequential(norm(width), nn.Linear(width, 2))

    def forward(self, x):
        return self.head(self.act(self.pick(list(x.split(1, dim=1)))))


@pytest.mark.parametrize(("norm", "reduction"), [(nn.Identity, "sum"), (nn.BatchNorm1d, "concat")])
def test_stock_classification_with_input_and_nested_choices(search, norm, reduction):
    x = torch.randn(640, 4)
    loader = DataLoader(TensorDataset(x, (x[:, 1] + x[:, 3] > 0).long()), batch_size=32)
    evaluator = Classification(
        learning_rate=0.05,
        num_classes=2,
        train_dataloaders=loader,
        val_dataloaders=loader,
        max_epochs=6,
        accelerator="cpu",
        **QUIET,
    )
    strategy = NADS(arc_learning_rate=0.1)
    best = search(Columns(norm, reduction), evaluator, strategy)
    assert (best["columns"], best["act"]) == ([1, 3], "alive")
    assert strategy.oneshot_module._batched == (norm is nn.Identity)


def test_an_unfit_argument_is_refused():
    with pytest.raises(ValueError, match="samples"):
        NADS(samples=0)


def test_a_nan_loss_stops_the_search():
    strategy = NADS()
    space = strategy.mutate_model(Shifts())
    with pytest.raises(DivergedError, match="nan"):
        strategy.mutate_evaluator(density(torch.full((16, 2), torch.nan), 1)).evaluate(space)


class Untrained(Shifts):
    """The learned mean is the better one, but only once it has come from afar."""

    def __init__(self):
        super().__init__()
        self.shift = LayerChoice(
            {"fixed": Shift(0.0), "learned": Shift(nn.Parameter(torch.tensor(-3.0)))}, label="mean"
        )


def test_a_warm_up_keeps_an_untrained_candidate_from_losing(search):
    def chance(warmup):
        strategy = NADS(estimator="hard", arc_learning_rate=0.5, warmup=warmup)
        module = DensityEstimation(learning_rate=0.1)
        search(Untrained(), density(1 + torch.randn(160, 4), 16, module), strategy)
        return strategy.distribution.probabilities["mean"]["learned"]

    assert chance(0) < 0.1 < 0.9 < chance(0.7)
