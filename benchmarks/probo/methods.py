"""ProBO and its peers behind one ask and tell. Peers run with their default settings."""

import logging
import math
from typing import Any

import optuna
from nni.algorithms.hpo.tpe_tuner import TpeTuner

from .problem import Parameters

optuna.logging.set_verbosity(optuna.logging.ERROR)
logging.getLogger("nni").setLevel(logging.ERROR)


class Peer:
    """Is told the worst value so far for a failed run: told nothing, it would go there again."""

    gen_calls = 0

    def __init__(self) -> None:
        self.values: list[float] = []

    def tell(self, parameters: Parameters, metric: float) -> None:
        if math.isfinite(metric):
            self.values.append(metric)
        else:
            metric = max(self.values, default=math.nan)
        self.record(parameters, metric)

    def record(self, parameters: Parameters, value: float) -> None:
        raise NotImplementedError


class NniTpe(Peer):
    def __init__(self, space: dict[str, Any], seed: int) -> None:
        super().__init__()
        self.tuner = TpeTuner(seed=seed)
        self.tuner.update_search_space(space)
        self.trial = 0

    def ask(self, context: None = None) -> Parameters:
        self.trial += 1
        return self.tuner.generate_parameters(self.trial)

    def record(self, parameters: Parameters, value: float) -> None:
        if math.isfinite(value):
            self.tuner.receive_trial_result(self.trial, parameters, value)
        self.tuner.trial_end(self.trial, math.isfinite(value))


class Optuna(Peer):
    def __init__(self, space: dict[str, Any], sampler: optuna.samplers.BaseSampler) -> None:
        super().__init__()
        self.study = optuna.create_study(sampler=sampler)
        self.distributions = {
            name: optuna.distributions.FloatDistribution(
                *spec["_value"], log=spec["_type"] == "loguniform"
            )
            for name, spec in space.items()
        }

    def ask(self, context: None = None) -> Parameters:
        self.trial = self.study.ask(self.distributions)
        return self.trial.params

    def record(self, parameters: Parameters, value: float) -> None:
        if math.isfinite(value):
            self.study.tell(self.trial, value)
        else:
            self.study.tell(self.trial, state=optuna.trial.TrialState.FAIL)


PEERS = {
    "NNI TPE": NniTpe,
    "Optuna TPE": lambda space, seed: Optuna(space, optuna.samplers.TPESampler(seed=seed)),
    "Optuna GP": lambda space, seed: Optuna(space, optuna.samplers.GPSampler(seed=seed)),
}
