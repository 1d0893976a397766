import nni
import pytest
from nni.mutable import ExpressionConstraint, Numerical
from nni.nas.evaluator import FunctionalEvaluator
from nni.nas.execution import SequentialExecutionEngine
from nni.nas.nn.pytorch import InputChoice, LayerChoice, ModelSpace, MutableDropout, MutableLinear
from nni.nas.space import RawFormatModelSpace, model_context
from torch import nn

from nni_nads import NadsError
from nni_nads.probo import ProBOStrategy


class Cells(ModelSpace):
    """Two operations, three pairs of inputs and two valid widths: twelve architectures."""

    def __init__(self):
        super().__init__()
        self.operation = LayerChoice([nn.ReLU(), nn.Tanh()], label="operation")
        self.inputs = InputChoice(3, n_chosen=2, label="inputs")
        width = nni.choice("width", [8, 16, 32])
        self.head = MutableLinear(width, 1)
        self.add_mutable(ExpressionConstraint(width < 32, label="budget"))

    def freeze(self, sample):
        with model_context(sample):
            return Cells()


class Dropout(ModelSpace):
    def __init__(self):
        super().__init__()
        self.dropout = MutableDropout(Numerical(0.0, 0.8, label="dropout"))
        self.inputs = InputChoice(2, n_chosen=None, label="inputs")


def score_cells(model):
    sample = nni.get_current_parameter().sample
    assert sample["inputs"] != [0, 1], "this wiring does not train"
    tanh = isinstance(model.operation, nn.Tanh)
    nni.report_final_result(tanh + sum(sample["inputs"]) + sample["width"] / 100)


def score_dropout(model):
    sample = nni.get_current_parameter().sample
    nni.report_final_result(len(sample["inputs"]) / 10 - (sample["dropout"] - 0.3) ** 2)


def search(space, score, count, state=None, **options):
    strategy = ProBOStrategy(seed=0, **options)
    engine = SequentialExecutionEngine(max_model_count=count, continue_on_failure=True)
    strategy.initialize(RawFormatModelSpace.from_model(space, FunctionalEvaluator(score)), engine)
    if state:
        strategy.load_state_dict(state)
    strategy.run()
    return strategy, [model.sample for model in engine.list_models()]


def test_each_valid_architecture_is_trained_once_across_a_resume():
    first, before = search(Cells(), score_cells, 7, model="switching", initial=4)
    second, after = search(Cells(), score_cells, 50, first.state_dict(), model="switching")
    assert len(before) == 7
    assert len(before + after) == len(set(map(str, before + after))) == 12
    best = max([*first.list_models(), *second.list_models()], key=lambda model: model.metric)
    assert best.sample == {"operation": 1, "inputs": [1, 2], "width": 16}
    assert [metric for _, metric in second.state_dict()["outcomes"]].count(None) == 4


def test_the_metric_is_maximised_over_continuous_and_open_choices():
    strategy, _ = search(Dropout(), score_dropout, 16)
    best = next(strategy.list_models(limit=1))
    assert best.sample == {"dropout": pytest.approx(0.3, abs=0.02), "inputs": [0, 1]}


def test_minimising_is_refused_since_nni_would_export_the_worst():
    with pytest.raises(NadsError, match="always maximises"):
        ProBOStrategy(optimize_mode="minimize")
