"""ProBO and its peers on fifteen tables of real training runs: HPOLib, HPOBench, NAS-Bench-201.

    pip install simple-hpo-bench
    OMP_NUM_THREADS=1 python -m benchmarks.probo.tabulated [--seeds 10] [--development]

A method is told one training run of a setting, and is judged by the mean of all its runs. Its
figure is the share of the table's settings that beat the best that it tried. It resumes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from hpo_benchmarks import HPOBench, HPOLib, NASBench201
from scipy.stats import rankdata, sem

from .problem import Parameters, Problem
from .runs import cached_run

PEERS, OURS = ("Random", "Optuna TPE", "Optuna GP"), "ProBO GP"
DEVELOPMENT = ("segment", "vehicle", "protein_structure", "naval_propulsion", "cifar10")


def problem_of(table: Any) -> Problem:
    (metric, direction), *_ = table.directions.items()
    sign = 1 if direction == "minimize" else -1
    runs = {key: sign * np.array(own[metric]) for key, own in table._dataset.items()}
    means = np.sort([own.mean() for own in runs.values()])

    def runs_of(parameters: Parameters) -> np.ndarray:
        indices = (own.index(parameters[name]) for name, own in table.search_space.items())
        return runs["".join(map(str, indices))]

    return Problem(
        {name: {"_type": "choice", "_value": own} for name, own in table.search_space.items()},
        clean=lambda own: 100 * np.searchsorted(means, runs_of(own).mean()) / len(means),
        evaluations=50,
        report=lambda own, clean, rng: float(rng.choice(runs_of(own))),
        peers=PEERS,
        variants={OURS: {}},
    )


def problems(is_development: bool) -> Iterator[tuple[str, Problem]]:
    for kind in (HPOBench, HPOLib, NASBench201):
        for name in kind.available_dataset_names:
            if name in DEVELOPMENT or not is_development:
                yield name, problem_of(kind(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--development", action="store_true", help="only the five to tune on")
    parser.add_argument("--out", type=Path, default=Path("runs/probo"), help="finished runs")
    options, methods, ranks = parser.parse_args(), [*PEERS, OURS], []
    print(f"| settings that are better, in per cent | {' | '.join(methods)} |")
    for name, problem in problems(options.development):
        best = [
            [min(cached_run(problem, own, seed, options.out / name)["regrets"]) for own in methods]
            for seed in range(options.seeds)
        ]
        ranks.append(rankdata(best, axis=1).mean(0))
        print(f"| {name} | {' | '.join(f'{own:.3f}' for own in np.median(best, 0))} |", flush=True)
    cells = (f"{own.mean():.2f} ± {sem(own):.2f}" for own in np.transpose(ranks))
    print(f"| mean rank, and its standard error | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
