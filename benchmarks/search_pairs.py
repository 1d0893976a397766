"""Every search on the reporting pairs, and the baselines, at a budget that two cores bear.

python benchmarks/search_pairs.py DATA WORK
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from search_data import idx, part_of

from nni_nads.comparison.entries import compare
from nni_nads.comparison.grid import Comparison
from nni_nads.pipeline import callbacks
from nni_nads.report.board import Board

BUDGET = {
    "levels": 2, "depth": 2, "width": 16, "max_items": 2000, "learning_rate": 1e-2,
    "members": 3, "member_steps": 100, "batch_size": 16, "warm_start": True,
    "search_steps": 60, "search_batch_size": 8, "samples": 4, "estimator": "hard",
    "arc_learning_rate": 0.1,
}  # fmt: skip
VARIANTS = {  # "long" is as long as DARTS takes
    "nads-long": {"search_steps": 240},
    "uniform-long": {"strategy": "uniform", "member_steps": 200},
    "darts": {"arc_learning_rate": 0.03},
    "gumbel-darts": {"arc_learning_rate": 0.03},
}
MAIN = ["nads-long", "darts", "uniform-long"]
EVERY = [
    *MAIN, "nads", "nads-no-variance", "uniform", "darts-single", "gumbel-darts",
    "gumbel-darts-single", "glow", "glow-single",
]  # fmt: skip
BASELINES = {
    "methods": ["max-softmax", "odin", "outlier-exposure"],
    "depth": 2, "member_steps": 200, "batch_size": 32, "max_items": 6000,
}  # fmt: skip
TEST_ITEMS = 1000

# The normal set and its classes, and those of the outliers.
PAIRS = {
    "mnist-0-4": (("mnist", "@0-4"), [("mnist", "@5-9")]),
    "fashion-0-4": (("fashion-mnist", "@0-4"), [("fashion-mnist", "@5-9")]),
    "mnist": (("mnist", ""), [("fashion-mnist", ""), ("notmnist", "")]),
    "fashion": (("fashion-mnist", ""), [("notmnist", "")]),
}
HARD, EASY = list(PAIRS)[:2], list(PAIRS)[2:]


def sets_of(pair: str, data: Path, work: Path) -> dict[str, Any]:
    def part(name: str, classes: str, split: str = "test", count: int = TEST_ITEMS) -> str:
        path = work / "sets" / split / f"{name}{classes.replace('@', '-')}.npy"
        return part_of(idx(data, name, split, classes), count, path)

    normal, outliers = PAIRS[pair]
    return {
        "data": part(*normal, "train", 2000),
        "inliers": part(*normal),
        "outliers": [part(*other) for other in outliers],
        "out": work / pair,
    }


def comparisons(data: Path, work: Path) -> Iterator[dict[str, Any]]:
    """The main question first and seed by seed, so that a run cut short still gives tables."""

    def searches(pairs: list[str], methods: list[str]) -> Iterator[dict[str, Any]]:
        for seeds, pair in itertools.product((1, 2, 3), pairs):
            own = {"methods": methods, "seeds": seeds, "variants": VARIANTS}
            yield BUDGET | sets_of(pair, data, work) | own

    yield from searches(HARD, [*MAIN, "nads"])
    labelled = {"data": idx(data, "mnist", "train"), "out": work / "baselines"}
    yield BASELINES | sets_of("mnist", data, work) | labelled
    yield from searches(EASY, MAIN)
    yield from searches(HARD, EVERY)
    yield from searches(EASY, EVERY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    pictures = dict.fromkeys(["probabilities", "cells", "separation"], lambda *_: None)
    with (
        patch.multiple(Board, **pictures),  # drawing would take as long as these small runs
        patch.object(callbacks, "time", SimpleNamespace(perf_counter=time.process_time)),
    ):
        for values in comparisons(arguments.data, arguments.work):
            print(values["out"], compare(Comparison.parse(values, Path.cwd())), flush=True)


if __name__ == "__main__":
    main()
