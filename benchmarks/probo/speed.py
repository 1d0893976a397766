"""Wall time of one suggestion after 100 observations: `python -m benchmarks.probo.speed`."""

import time

import numpy as np
import optuna

from nni_nads.probo import Optimizer

from .methods import Optuna
from .synthetic import PROBLEMS
from .table import median_with_interval

OBSERVATIONS, SEEDS = 100, 20


def seconds(method: str, problem: str, seed: int) -> float:
    """The 101st suggestion. The 100th comes first, since Optuna starts each fit from its last."""
    space, f = PROBLEMS[problem].space, PROBLEMS[problem].clean
    rng = np.random.default_rng(seed)
    history = [
        {name: rng.uniform(*spec["_value"]) for name, spec in space.items()}
        for _ in range(OBSERVATIONS - 1)
    ]
    if method == "Optuna GP":
        optimizer = Optuna(space, optuna.samplers.GPSampler(seed=seed))
        optimizer.study.add_trials(
            optuna.create_trial(params=p, distributions=optimizer.distributions, value=f(p))
            for p in history
        )
    else:
        optimizer = Optimizer(space, seed=seed, **PROBLEMS[problem].variants[method])
        for parameters in history:
            optimizer.tell(parameters, f(parameters))
    parameters = optimizer.ask()
    optimizer.tell(parameters, f(parameters))
    start = time.perf_counter()
    optimizer.ask()
    return time.perf_counter() - start


def main() -> None:
    methods = ("Optuna GP", "ProBO GP", "ProBO GP, 1024 draws")
    print(f"| ms | {' | '.join(methods)} |\n| --- | --- | --- | --- |")
    for problem in ("branin", "hartmann6"):
        # The methods take turns, so that a drift of the machine's speed favours none.
        times = 1e3 * np.array([[seconds(m, problem, s) for m in methods] for s in range(SEEDS)])
        print(f"| {problem} | {' | '.join(map(median_with_interval, times.T))} |")


if __name__ == "__main__":
    main()
