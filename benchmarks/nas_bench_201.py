"""NADS, DARTS and GumbelDARTS on NNI's NAS-Bench-201 at equal CPU time, judged by its table.

    pip install simple-hpo-bench
    OMP_NUM_THREADS=1 python benchmarks/nas_bench_201.py DATA WORK [--seeds 5] [--set cifar10]
    OMP_NUM_THREADS=1 python benchmarks/nas_bench_201.py DATA WORK --set fashion-mnist --development

DATA holds NAME-train.npy and NAME-train-labels.npy. The table has each cell's accuracy on CIFAR-10
after 200 epochs at full size. `--development` never opens it: it tries each strategy's settings,
and trains their cells briefly. It resumes.
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from cpu_budget import built, classification, labelled, search, trained
from nni.nas.hub.pytorch import NasBench201
from nni.nas.hub.pytorch.nasbench201 import PRIMITIVES
from nni.nas.strategy import DARTS, GumbelDARTS
from torch.utils.data import random_split

from nni_nads import NADS
from nni_nads.common import hardware
from nni_nads.common.files import read_json, write_json
from nni_nads.search.distribution import ArchitectureDistribution

Cell = tuple[str, ...]  # an operation for each of the edges

EDGES = ("0_1", "0_2", "1_2", "0_3", "1_3", "2_3")  # the table's Op0 to Op5
CLASSES, ITEMS, DRAWS = 10, 12_000, 300
CHANCE = 11  # per cent


def gumbel_darts(temperature: float, **options: Any) -> GumbelDARTS:
    """NNI anneals by epochs, which a budget of time lacks."""
    return GumbelDARTS(temperature=(temperature, temperature), **options)


TRIED: dict[str, Callable[[], Any]] = {
    "NADS": NADS,
    "NADS, no start": lambda: NADS(prior=ArchitectureDistribution({}), estimator="hard"),
    "DARTS, rate 0.003": lambda: DARTS(arc_learning_rate=0.003),
    "DARTS, rate 0.03": lambda: DARTS(arc_learning_rate=0.03),
    "DARTS, rate 0.03, warm": lambda: DARTS(arc_learning_rate=0.03, warmup_epochs=3),
    "GumbelDARTS, rate 0.003": lambda: gumbel_darts(1.0, arc_learning_rate=0.003),
    "GumbelDARTS, rate 0.03": lambda: gumbel_darts(1.0, arc_learning_rate=0.03),
    "GumbelDARTS, rate 0.03, warm": lambda: gumbel_darts(
        1.0, arc_learning_rate=0.03, warmup_epochs=3
    ),
}
CHOSEN = ["NADS", "NADS, no start", "DARTS, rate 0.03", "GumbelDARTS, rate 0.03"]


def cell_of(architecture: dict[str, str]) -> Cell:
    return tuple(architecture[f"cell/{edge}"] for edge in EDGES)


def architecture_of(cell: Cell) -> dict[str, str]:
    return {f"cell/{edge}": operation for edge, operation in zip(EDGES, cell, strict=True)}


def found_by(
    strategy: Any, space: Any, images: Any, seconds: float, work: Path
) -> dict[str, list[Cell]]:
    """Return the likeliest cell, and of NADS its draws, and both as its start alone had them."""
    found = {"likeliest": [cell_of(search(space, strategy, images, seconds, CLASSES, work))]}
    if not isinstance(strategy, NADS):
        return found
    values, prior = strategy.distribution.values, strategy.oneshot_module.sampler.log_prior
    found["draws"] = [cell_of(strategy.distribution.sample()) for _ in range(DRAWS)]
    if prior.std() > 1e-4:
        start = ArchitectureDistribution(values, dict(zip(values, prior, strict=True)))
        found["the start's likeliest"] = [cell_of(start.mode)]
        found["the start's draws"] = [cell_of(start.sample()) for _ in range(DRAWS)]
    return found


def log_loss(model: Any, training: Any, held_out: Any) -> float:
    """After a fixed number of steps, so that a cheap cell gains nothing by its speed."""
    images, labels = held_out[:]
    ensemble = trained([model], classification(None, CLASSES, training, steps=600))
    return F.nll_loss(ensemble.predict(images).probabilities.log(), labels).item()


def has_path(cell: Cell) -> bool:
    reached = {"0"}
    for edge, operation in zip(EDGES, cell, strict=True):
        if edge[0] in reached and operation != "none":
            reached.add(edge[-1])
    return "3" in reached


def true_accuracies() -> dict[Cell, float]:
    from hpo_benchmarks import NASBench201

    table = NASBench201("cifar10")
    names = [name.removeprefix("nor_") for name in table.search_space["Op0"]]
    accuracies = {
        tuple(names[int(digit)] for digit in key): float(np.mean(runs["val_acc"]))
        for key, runs in table._dataset.items()
    }
    at_chance = {cell for cell, accuracy in accuracies.items() if accuracy < CHANCE}
    if at_chance != {cell for cell in product(PRIMITIVES, repeat=6) if not has_path(cell)}:
        raise SystemExit("The table does not say the order of its edges, and it is not EDGES.")
    return accuracies


def print_table(results: dict[str, list[dict[str, Any]]]) -> None:
    accuracies = true_accuracies()
    every = np.array(list(accuracies.values()))
    rows = {"random draws": [list(accuracies)], "3x3 convolutions only": [[("conv_3x3",) * 6]]}
    for name, runs in results.items():
        rows |= {f"{name}: {what}": [run[what] for run in runs] for what in runs[0]}
    print("| | accuracy | cells that are better, in per cent | seed by seed |")
    for name, runs in rows.items():
        found = np.array([[accuracies[tuple(cell)] for cell in run] for run in runs])
        better = 100 * (1 - np.searchsorted(np.sort(every), found, "right") / len(every)).mean(1)
        seeds = ", ".join(f"{share:.1f}" for share in better)
        print(f"| {name} | {found.mean():.2f} | {better.mean():.1f} | {seeds} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--set", default="cifar10", help="labelled images of ten classes")
    parser.add_argument(
        "--size", type=int, nargs=3, default=(16, 8, 1), metavar=("SIDE", "CHANNELS", "CELLS")
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=60, help="of each search")
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=TRIED)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    hardware.keep_freed_memory()
    side, *size = options.size
    space = partial(NasBench201, *size, CLASSES)
    images, results = labelled(options.data, f"{options.set}-train", side, ITEMS), {}
    training, held_out = random_split(images, [5 / 6, 1 / 6], torch.Generator().manual_seed(0))
    parts = (options.set, *options.size, f"{options.seconds:g}s", *["dev"] * options.development)
    folder = options.work / "-".join(map(str, parts))
    names = options.methods or (TRIED if options.development else CHOSEN)
    for seed, name in product(range(options.seeds), names):
        if not (path := folder / f"{name}, seed {seed}.json").exists():
            torch.manual_seed(seed)
            found = found_by(TRIED[name](), space(), training, options.seconds, options.work)
            if options.development:
                model = built(space, architecture_of(found["likeliest"][0]))
                found["log-loss"] = log_loss(model, training, held_out)
            write_json(path, found)
        results.setdefault(name, []).append(found := read_json(path))
        print(name, seed, *found["likeliest"][0], found.get("log-loss", ""), flush=True)
    if not options.development:
        print_table(results)


if __name__ == "__main__":
    main()
