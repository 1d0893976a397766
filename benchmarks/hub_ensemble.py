"""Ensembles of classifiers from a hub space at equal CPU time, on CIFAR-10 with SVHN as outliers.

    OMP_NUM_THREADS=1 python benchmarks/hub_ensemble.py DATA WORK [--space NAME] [--steps N]

DATA holds NAME-train.npy and NAME-test.npy, with their labels in NAME-train-labels.npy and
NAME-test-labels.npy. It resumes.
"""

import argparse
import copy
import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F
from cpu_budget import built, classification, labelled, search, trained
from nni.nas.hub import pytorch as hub
from nni.nas.strategy import DARTS
from torch import Tensor
from torch.utils.data import TensorDataset

from nni_nads import NADS, Ensemble
from nni_nads.common import hardware
from nni_nads.common.files import read_json, write_json
from nni_nads.evaluation.metrics import separation

CLASSES, SIDE, TRAINING_ITEMS, TEST_ITEMS = 10, 16, 12_000, 2000
MEMBERS, SEARCH_SHARE = 3, 1 / 6
SPACES: dict[str, Callable[[], Any]] = {
    "nas-bench-201": partial(hub.NasBench201, 8, 1, CLASSES),
    "darts": partial(hub.DARTS, width=4, num_cells=3, dataset="cifar"),
}


class Race(NamedTuple):
    """What every method is given. Each method returns its trained ensemble."""

    space: Callable[[], Any]
    training: TensorDataset
    seconds: float
    steps: int
    seed: int
    work: Path

    def nads(self, **options: Any) -> Ensemble:
        self._search(strategy := NADS(**options))
        by = self._evaluator(1 - SEARCH_SHARE)
        return strategy.ensemble(MEMBERS, warm_start=not self.steps, evaluator=by, seed=self.seed)

    def darts(self) -> Ensemble:
        """Its members start from the shared weights, as those of NADS do."""
        best = self._search(strategy := DARTS(arc_learning_rate=0.03))
        if self.steps:
            return self._unsearched([best] * MEMBERS)
        models = (copy.deepcopy(strategy.supernet.freeze(best)) for _ in range(MEMBERS))
        return trained(models, self._evaluator(1 - SEARCH_SHARE))

    def uniform(self) -> Ensemble:
        random, space = np.random.RandomState(self.seed), self.space().simplify()
        draws: list[dict[str, Any]] = [{} for _ in range(MEMBERS)]
        for draw, choice in product(draws, space.values()):
            choice.random(draw, random)
        return self._unsearched(draws)

    def convolutions(self) -> Ensemble:
        return self._unsearched([dict.fromkeys(self.space().simplify(), "conv_3x3")] * MEMBERS)

    def _search(self, strategy: Any) -> dict[str, Any]:
        seconds = self.seconds * SEARCH_SHARE
        return search(self.space(), strategy, self.training, seconds, CLASSES, self.work)

    def _evaluator(self, share: float) -> Any:
        if self.steps:
            return classification(None, CLASSES, self.training, steps=self.steps)
        return classification(self.seconds * share / MEMBERS, CLASSES, self.training)

    def _unsearched(self, architectures: list[dict[str, Any]]) -> Ensemble:
        return trained((built(self.space, each) for each in architectures), self._evaluator(1))


METHODS: dict[str, Callable[[Race], Ensemble]] = {
    "NADS": Race.nads,
    "NADS, weighing time": partial(Race.nads, time_weight=1.0),
    "uniform draws": Race.uniform,
    "seeds of DARTS's architecture": Race.darts,
    "seeds of 3x3 convolutions": Race.convolutions,  # in NAS-Bench-201 alone
}


def measured(ensemble: Ensemble, tests: TensorDataset, outliers: Tensor) -> dict[str, float]:
    images, labels = tests.tensors
    known, unknown = ensemble.predict(images), ensemble.predict(outliers)
    figures = {
        "accuracy": (known.probabilities.argmax(1) == labels).float().mean().item(),
        "log-loss": F.nll_loss(known.probabilities.log(), labels).item(),
    }
    for name in ("uncertainty", "disagreement"):
        scores = (getattr(prediction, name).numpy() for prediction in (known, unknown))
        figures[f"AUROC, `{name}`"] = separation(*scores)["auroc"]
    return figures


def table(rows: dict[str, list[dict[str, float]]], sign: str = "") -> str:
    """Means over the seeds, with Student's 95% interval."""

    def cell(values: list[float]) -> str:
        if len(values) == 1:
            return f"{values[0]:{sign}.3f}"
        half = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
        return f"{np.mean(values):{sign}.3f} ± {half:.3f}"

    columns = list(next(iter(rows.values()))[0])
    lines = [["method", *columns], ["---"] + ["--:"] * len(columns)]
    lines += [[name, *(cell([r[c] for r in runs]) for c in columns)] for name, runs in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--space", choices=SPACES, default="nas-bench-201")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=120, help="for each method and seed")
    parser.add_argument("--steps", type=int, default=0, help="of each member, afresh and untimed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    hardware.keep_freed_memory()
    training = labelled(options.data, "cifar10-train", SIDE, TRAINING_ITEMS)
    tests, outliers = (
        labelled(options.data, f"{name}-test", SIDE, TEST_ITEMS) for name in ("cifar10", "svhn")
    )
    space, budget = SPACES[options.space], (options.seconds, options.steps)
    folder = options.work / f"{options.space}-{options.seconds:g}s-{options.steps}"
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in options.methods}
    for seed, name in product(range(options.seeds), options.methods):
        if not (path := folder / f"{name}, seed {seed}.json").exists():
            torch.manual_seed(seed)
            started = time.process_time()
            ensemble = METHODS[name](Race(space, training, *budget, seed, options.work))
            spent = {"CPU seconds": time.process_time() - started}
            write_json(path, measured(ensemble, tests, outliers.tensors[0]) | spent)
        rows[name].append(read_json(path))

    print(table(rows))
    reference = rows.pop(options.methods[0])
    differences = {
        name: [{c: a[c] - b[c] for c in a} for a, b in zip(runs, reference, strict=True)]
        for name, runs in rows.items()
    }
    if differences:
        print(f"Less {options.methods[0]}, seed by seed:\n\n{table(differences, '+')}")


if __name__ == "__main__":
    main()
