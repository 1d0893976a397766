"""ProBO as a multi-trial strategy for NNI's neural architecture search."""

import logging
from typing import Any

from nni.mutable import Categorical, CategoricalMultiple, LabeledMutable, Numerical, Sample
from nni.nas.execution import ExecutionEngine
from nni.nas.space import ExecutableModelSpace, ModelStatus
from nni.nas.strategy.base import Strategy

from ..errors import NadsError
from .observations import observe
from .optimizer import Optimizer
from .parameters import is_number
from .space import Parameters

_logger = logging.getLogger(__name__)


class ProBOStrategy(Strategy):
    """Trains the architectures that ProBO chooses, where `Random()` or `TPE()` would stand.

    It maximises the evaluator's final metric, as NNI's `export_top_models` does. A model that fails
    to train is a failed run. No architecture is trained twice, and constraints are kept.

    Args:
        options: Those of `Optimizer`, such as `model`, `acquisition` and `seed`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        if "optimize_mode" in options:
            raise NadsError("NNI's NAS always maximises: report the negative of a loss.")
        self._options = options
        self._earlier: list[tuple[Parameters, Any]] = []
        self._submitted: list[tuple[Parameters, ExecutableModelSpace]] = []

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())

    def _initialize(
        self, model_space: ExecutableModelSpace, engine: ExecutionEngine
    ) -> ExecutableModelSpace:
        # Constraints are leaves too, but choose nothing: `contains` enforces them.
        self._mutables = {
            label: mutable
            for label, mutable in model_space.simplify().items()
            if isinstance(mutable, Categorical | CategoricalMultiple | Numerical)
        }
        space = {
            name: spec
            for mutable in self._mutables.values()
            for name, spec in _search_space(mutable).items()
        }
        self._optimizer = Optimizer(
            space, optimize_mode="maximize", feasible=self._is_new_and_valid, **self._options
        )
        return model_space

    def _run(self) -> None:
        while self.wait_for_resource():
            pending = [point for point, model in self._submitted if _is_pending(model)]
            outcomes = self._outcomes()
            self._tried = [self._sample(point) for point in pending + [p for p, _ in outcomes]]
            self._optimizer._replay([observe(*outcome) for outcome in outcomes], pending)
            point = self._optimizer.ask()
            if point is None:
                _logger.info("Every architecture has been tried.")
                return
            model = self.model_space.freeze(self._sample(point))
            self._submitted.append((point, model))
            self.engine.submit_models(model)

    def state_dict(self) -> dict[str, Any]:
        return {"outcomes": self._outcomes()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier = [(point, metric) for point, metric in state_dict["outcomes"]]

    def _outcomes(self) -> list[tuple[Parameters, Any]]:
        ended = [(point, model) for point, model in self._submitted if not _is_pending(model)]
        return self._earlier + [(point, model.metric) for point, model in ended]

    def _is_new_and_valid(self, point: Parameters) -> bool:
        sample = self._sample(point)
        return sample not in self._tried and self.model_space.contains(sample)

    def _sample(self, point: Parameters) -> Sample:
        return {label: _value(mutable, point) for label, mutable in self._mutables.items()}


def _is_pending(model: ExecutableModelSpace) -> bool:
    """A metric may arrive after the end of training, and an interrupted model did not fail."""
    return model.metric is None and model.status not in (ModelStatus.Failed, ModelStatus.Invalid)


def _search_space(mutable: LabeledMutable) -> dict[str, Any]:
    quantile = {"_type": "uniform", "_value": [1e-4, 1 - 1e-4]}
    if isinstance(mutable, Categorical):
        return {mutable.label: {"_type": "choice", "_value": _options(mutable)}}
    if isinstance(mutable, CategoricalMultiple):
        # With a count to meet, each candidate gets a priority, so that every point is valid.
        spec = quantile if mutable.n_chosen is not None else {"_type": "choice", "_value": [0, 1]}
        return {f"{mutable.label}/{i}": spec for i in range(len(mutable.values))}
    return {mutable.label: quantile}


def _value(mutable: LabeledMutable, point: Parameters) -> Any:
    if isinstance(mutable, Categorical):
        return mutable.values[_options(mutable).index(point[mutable.label])]
    if isinstance(mutable, CategoricalMultiple):
        priorities = [point[f"{mutable.label}/{i}"] for i in range(len(mutable.values))]
        count = sum(priorities) if mutable.n_chosen is None else mutable.n_chosen
        chosen = sorted(range(len(priorities)), key=lambda i: -priorities[i])[:count]
        return [mutable.values[i] for i in sorted(chosen)]
    return float(mutable.qclip(mutable.distribution.ppf(point[mutable.label])))


def _options(choice: Categorical) -> list[Any]:
    """Numbers keep their order, unless they merely count the candidates of a `LayerChoice`."""
    indices = list(range(len(choice.values)))
    if all(map(is_number, choice.values)) and choice.values != indices:
        return choice.values
    return [str(i) for i in indices]
