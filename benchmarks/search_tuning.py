"""Try search recipes on development pairs: Fashion-MNIST against MNIST, and upside down.

python benchmarks/search_tuning.py DATA WORK [--tries NAME ...] [--seeds N ...]
"""

import argparse
import shutil
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from search_data import idx, part_of

from nni_nads.files import read_json, write_json
from nni_nads.pipeline import strategies
from nni_nads.pipeline.run import Run
from nni_nads.pipeline.stages import fit
from nni_nads.report.board import Board
from nni_nads.search.host import DARTS
from nni_nads.search.step import NadsModule
from nni_nads.search.strategy import NADS
from nni_nads.settings import Settings

BASE = {
    "features": "none", "levels": 2, "depth": 2, "width": 16, "max_items": 2500,
    "members": 3, "member_steps": 150, "batch_size": 16, "learning_rate": 1e-2, "warm_start": False,
    "search_steps": 100, "search_batch_size": 8, "samples": 4, "estimator": "relaxed",
    "arc_learning_rate": 0.03, "warmup": 0.0, "temperature": 1.5, "final_temperature": 0.5,
    "search_lambda": 1.0, "search_unit": "bits_per_dim", "entropy_floor": 0.0, "prune_below": 0.0,
}  # fmt: skip
FAST = {"arc_learning_rate": 0.1}
HARD = FAST | {"estimator": "hard", "search_steps": 150}
LONG = HARD | {"search_steps": 450}  # as long as DARTS takes
SEARCHES: dict[str, dict[str, Any]] = {
    "uniform": {"strategy": "uniform"},
    "uniform long": {"strategy": "uniform", "member_steps": 330},  # DARTS's time goes to members
    "uniform shared": LONG | {"arc_learning_rate": 0.0},  # weights are shared, nothing is searched
    "nads": {},
    "nads rate 0.1": FAST,
    "nads warm-up": FAST | {"warmup": 0.5},
    "nads cold": FAST | {"temperature": 0.7, "final_temperature": 0.2},
    "nads nats": FAST | {"search_unit": "nats", "search_lambda": 0.02},
    "nads floor": FAST | {"entropy_floor": 1.7},
    "nads held-out": FAST,
    "nads pruned": FAST | {"prune_below": 0.03, "search_steps": 130},
    "nads hard": HARD,
    "nads hard long": LONG,
    "darts": {"strategy": "darts"},
    "darts rate 0.0003": {"strategy": "darts", "arc_learning_rate": 3e-4},
    "darts rate 0.01": {"strategy": "darts", "arc_learning_rate": 0.01},
    "darts rate 0.1": {"strategy": "darts"} | FAST,
    "darts warm-up": {"strategy": "darts", "warmup": 0.5} | FAST,
}
# "NAME warm" starts the members from the shared weights of the search NAME.
TRIES = SEARCHES | {f"{name} warm": own | {"warm_start": True} for name, own in SEARCHES.items()}


class HeldOutLogitsModule(NadsModule):
    """Even steps move the weights on training data, and odd ones the logits on held-out data."""

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return super().training_step(batch["val" if batch_idx % 2 else "train"], batch_idx)

    def advance_optimization(self, loss: Any, batch_idx: int, *clipping: Any) -> None:
        if batch_idx % 2:
            self.manual_backward(loss)
        else:
            super().advance_optimization(loss, batch_idx, *clipping)
            self.sampler.zero_grad()


class HeldOutLogits(NADS):
    def train_dataloader(self, *loaders: Any) -> Any:
        return DARTS().train_dataloader(*loaders)

    def configure_oneshot_module(self, training_module: Any) -> NadsModule:
        assert self._sampler is not None
        return HeldOutLogitsModule(training_module, self._sampler, self.options)


def attempt(name: str, seed: int, shared: dict[str, Any], folder: Path) -> dict[str, float]:
    run = Run(Settings.parse(BASE | shared | TRIES[name] | {"seed": seed, "out": folder}))
    searched = folder.parents[1] / name.removesuffix(" warm") / folder.name / "search"
    if name not in SEARCHES and searched.exists():
        with run.claimed():
            shutil.copytree(searched, folder / "search", dirs_exist_ok=True)
    ticks = {"search": [], "member": []}  # CPU seconds, which other processes do not disturb

    def watch(progress: Any) -> None:
        ticks.get(progress.task[:6], []).append(time.process_time())

    with (
        patch.object(strategies, "NADS", HeldOutLogits if "held-out" in name else NADS),
        patch.multiple(Board, probabilities=skip, cells=skip, separation=skip, histograms=skip),
    ):
        metrics = fit(run, watch=watch)
    own, rounds = metrics["views"]["pixels"], ticks["search"]
    figures = {key: own[key] for key in ("bits_per_dim", "held_out_waic", "held_out_waic_nats")}
    for path, scores in metrics["outliers"].items():
        figures |= {f"{Path(path).stem} {s}": scores[s]["auroc"] for s in ("waic", "default")}
    figures["entropy"] = read_json(run.result("search", "pixels")).get("entropy", np.nan)
    figures["search_seconds"] = np.diff(rounds).mean() * len(rounds) if rounds else 0.0
    return figures


def skip(*_: Any) -> None:
    """Drawing for TensorBoard would take as long as these small searches."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tries", nargs="+", choices=TRIES, default=list(TRIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()
    data, work = arguments.data, arguments.work

    fashion, mnist = (idx(data, name, "test") for name in ("fashion-mnist", "mnist"))
    shared = {
        "data": part_of(idx(data, "fashion-mnist", "train"), 2500, work / "train.npy"),
        "inliers": part_of(fashion, 500, work / "fashion.npy"),
        "outliers": [
            part_of(mnist, 500, work / "mnist.npy"),
            part_of(fashion, 500, work / "upside-down.npy", upside_down=True),
        ],
    }
    for seed in arguments.seeds:
        for name in arguments.tries:
            if not (result := work / name / f"seed-{seed}.json").exists():
                started = time.process_time()
                write_json(result, attempt(name, seed, shared, result.with_suffix("")))
                print(f"({time.process_time() - started:.0f} s)", end=" ")
            print(name, seed, *(f"{v:.3f}" for v in read_json(result).values()), flush=True)


if __name__ == "__main__":
    main()
