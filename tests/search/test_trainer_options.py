"""NADS under the options of Lightning's `Trainer`."""

import inspect
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from nni.nas.evaluator.pytorch import DataLoader, Lightning, Trainer
from nni.nas.nn.pytorch import InputChoice, LayerChoice, ModelSpace
from pytorch_lightning.callbacks import LambdaCallback, timer
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import IterableDataset

from nni_nads import NADS, DensityEstimation
from search_spaces.glow import GlowSpace

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {
    "logger": False, "enable_checkpointing": False, "enable_progress_bar": False,
    "enable_model_summary": False, "accelerator": "cpu",
}  # fmt: skip


class Residuals(ModelSpace):
    """Nothing here is cast by autocast, so mixed precision must change no number."""

    def __init__(self):
        super().__init__()
        self.shape = LayerChoice({"line": nn.Identity(), "step": nn.Tanh()}, label="shape")
        self.pick = InputChoice(3, 2, label="pick")
        self.scale = nn.Parameter(torch.zeros(2, 2))

    def forward(self, x):
        mean = self.scale.sum() * self.shape(x[:, 0]) + self.pick([0 * x[:, 0], *x.T / 9])
        return -((x[:, 1] - mean) ** 2)


def curve():
    x = 2 * torch.randn(64)
    return torch.stack([x, 3 * x.tanh()], 1)


def density(data, module=None, **options):
    loader = DataLoader(data, batch_size=16)
    return Lightning(module or DensityEstimation(0.05), Trainer(**QUIET | options), loader, loader)


def scaled():
    """What `16-mixed` is on a GPU, with a scale that changes at every step of either optimiser."""
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 8.0, growth_interval=1))]


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_mixed_precision_takes_the_steps_of_float32(search, optimizer):
    def learned(**options):
        torch.manual_seed(0)
        gradients = []
        watch = LambdaCallback(
            on_train_batch_end=lambda trainer, module, *_: gradients.extend(
                weight.grad.clone() for weight in module.parameters()
            )
        )
        module = DensityEstimation(0.05, optimizer=optimizer)
        strategy = NADS(gradient_clip_val=0.1)
        search(
            Residuals(),
            density(curve(), module, max_epochs=3, callbacks=[watch], **options),
            strategy,
        )
        assert strategy.distribution.probabilities["shape"]["step"] != 0.5
        return gradients, strategy.oneshot_module.state_dict()

    expected = learned()
    torch.testing.assert_close(learned(precision="bf16-mixed"), expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(learned(plugins=scaled()), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_a_flow_and_its_members_learn_in_bfloat16(search, optimizer):
    x, module = torch.rand(32, 1, 4, 4) / 4, DensityEstimation(0.01, optimizer=optimizer)
    space = GlowSpace((1, 4, 4), levels=1, depth=1, width=4)
    before = space(x).mean()
    strategy = NADS(2, gradient_clip_val=1.0)
    search(space, density(x, module, max_epochs=2, precision="bf16-mixed"), strategy)
    assert strategy.ensemble(1).predict(x).log_likelihood.mean() > space(x).mean() > before


def temperatures(search, data, after_step=lambda: None, **limits):
    seen = []

    def note(trainer, module, outputs, *_):
        seen.append(outputs["temperature"].item())
        after_step()

    evaluator = density(data, callbacks=[LambdaCallback(on_train_batch_end=note)], **limits)
    search(Residuals(), evaluator, NADS(temperature=1.0, final_temperature=0.1))
    return seen


def test_the_temperature_falls_with_max_time(search, monkeypatch):
    steps = []
    monkeypatch.setattr(timer, "time", SimpleNamespace(monotonic=lambda: len(steps)))
    seen = temperatures(search, curve(), lambda: steps.append(1), max_time={"seconds": 10})
    assert seen == pytest.approx([0.1 ** (t / 10) for t in range(10)])


def test_the_temperature_falls_with_the_nearer_of_steps_and_epochs(search):
    expected = pytest.approx([0.1 ** (t / 3) for t in range(4)])
    assert temperatures(search, curve(), max_steps=8, max_epochs=9) == expected
    assert temperatures(search, curve(), max_steps=80, max_epochs=1) == expected


class Stream(IterableDataset):
    def __iter__(self):
        return iter(curve())


def test_the_temperature_falls_by_epochs_if_the_loader_has_no_length(search):
    assert temperatures(search, Stream(), max_epochs=2) == pytest.approx([1] * 4 + [0.1**0.5] * 4)


def test_tensorboard_gets_the_probabilities_under_the_names_that_darts_uses(search, tmp_path):
    logger, strategy = TensorBoardLogger(tmp_path), NADS(log_prob_every_n_step=1)
    search(
        Residuals(), density(curve(), max_epochs=1, logger=logger, log_every_n_steps=1), strategy
    )
    events, learned = EventAccumulator(logger.log_dir).Reload(), strategy.distribution.probabilities
    assert events.Scalars("prob/shape/step")[-1].value == pytest.approx(learned["shape"]["step"])
    for i in range(3):
        [without] = itertools.combinations(sorted({0, 1, 2} - {i}), 2)
        assert events.Scalars(f"prob/pick/{i}")[-1].value == pytest.approx(
            1 - learned["pick"][without]
        )


@pytest.mark.parametrize("name", ["search_lambda", "search_unit", "prune_below"])
def test_an_unknown_argument_is_refused(name):
    with pytest.raises(TypeError, match=f"NADS.*unexpected keyword argument '{name}'"):
        NADS(**{name: 0})


def test_every_argument_is_documented():
    manual = (Path(__file__).parents[2] / "docs/own-space.md").read_text()
    assert [name for name in inspect.signature(NADS).parameters if f"`{name}`" not in manual] == []
