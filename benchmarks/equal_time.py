"""NADS against plain Glow, no search and DARTS, at equal CPU time with the search included.

    python benchmarks/equal_time.py DATA WORK [--sets NAME ...] [--seeds 3] [--plot FOLDER]

DATA holds NAME-train.npy and NAME-test.npy for each set. Run it on one thread. It resumes.
"""

import argparse
import itertools
import json
import shutil
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.stats
from benchmark_data import part_of
from matplotlib.figure import Figure

from nni_nads.common import hardware
from nni_nads.common.files import read_json
from nni_nads.figures.board import Board
from nni_nads.flow import AdaptiveGlow, Glow, spaces
from nni_nads.pipeline.measure import mean_aurocs
from nni_nads.pipeline.stages import fit, run_stage
from nni_nads.run.folder import SEARCH, SHARED, Run
from nni_nads.search.host import ModelSpace
from nni_nads.settings import Settings
from nni_nads.training import callbacks

OUTLIERS = {
    "mnist": ["notmnist", "fashion-mnist", "kmnist"],
    "fashion-mnist": ["mnist", "kmnist"],
    "svhn": ["cifar10", "dtd"],
    "cifar10": ["svhn", "dtd"],
    "celeba": ["svhn", "cifar10"],
}
SHORT = {"members": 3, "search_steps": 150, "member_steps": 300, "max_items": 3400}
METHODS: dict[str, dict[str, Any]] = {
    "NADS": {},
    "plain Glow": {"space": "glow-on-the-kernel"},
    "one fixed architecture": {"space": "fixed"},
    "uniform draws": {"strategy": "uniform"},
    "DARTS": {"strategy": "darts", "arc_learning_rate": 0.003},  # at ours it empties its cells
}
TESTED, PILOT = 1000, 80  # images of each set; steps by which a method is timed
# The choices of the fixed architectures, by the ends of their labels. Any other edge is zero.
CHOSEN = {"edge02": "identity", "edge23": "conv_1x1", "scale": "tanh", "pixels": "equalisation"}
CHOSEN |= {"context": "masked_conv"}

Row = dict[str, Any]


def chosen(label: str, candidates: Any) -> Any:
    return candidates[CHOSEN.get(label.rpartition("_")[2], "zero")]()


class GlowOnTheKernel(Glow, ModelSpace):
    """Glow's three convolutions as a cell, which runs as fast as its rivals do."""

    def __init__(self, shape: Any, **sizes: Any) -> None:
        super().__init__(shape=shape, choose=chosen, extra_operations=["conv_1x1"], **sizes)


class Fixed(AdaptiveGlow, ModelSpace):
    """The one architecture that was best in the mean of CIFAR-10 and Fashion-MNIST."""

    def __init__(self, shape: Any, **sizes: Any) -> None:
        super().__init__(shape=shape, choose=chosen, **sizes)


def seconds(run: Run) -> tuple[float, float]:
    """Return the CPU seconds of the search, and those of all members, together and apart."""
    results = [run.result(stage, "pixels") for stage in (SEARCH, SHARED, *run.members)]
    search, *members = (read_json(path)["seconds"] for path in results if path.exists())
    return search, sum(members)


def steps_for(values: Row, budget: tuple[float, float], out: Path) -> Row:
    """Time a short run, and return the steps that fill the search's and the members' budget."""
    short = {"member_steps": PILOT, "search_steps": PILOT // 4, "max_items": 300, "out": out}
    shutil.rmtree(out, ignore_errors=True)
    run = Run(Settings.parse(values | short | {"members": 1, "shared_training": 0}))
    with run.claimed():
        for stage in (SEARCH, *run.members):
            run_stage(run, stage)
    search, member = seconds(run)
    shared = 0 if values.get("strategy") == "uniform" else values["shared_training"]
    members = member * (shared + (1 - shared) * Settings.parse(values).members)
    if not search:
        return {"member_steps": round(PILOT * sum(budget) / members, -1)}
    steps = (PILOT // 4 * budget[0] / search, PILOT * budget[1] / members)
    return {"search_steps": round(steps[0]), "member_steps": round(steps[1], -1)}


def measured(options: argparse.Namespace, name: str, seed: int, method: str) -> Row:
    out = options.work / name / f"{method.replace(' ', '-')}-{seed}"
    if (path := out.with_suffix(".json")).exists():
        return read_json(path)
    inliers, *outliers = (
        part_of(str(options.data / f"{each}-test.npy"), TESTED, options.work / f"{each}.npy")
        for each in (name, *OUTLIERS[name])
    )
    values = {"data": options.data / f"{name}-train.npy", "inliers": inliers, "outliers": outliers}
    values |= {"features": "none", "seed": seed} | options.settings | METHODS[method]
    if method != "NADS":
        budget = measured(options, name, seed, "NADS")["seconds"]
        ours = read_json(Path(out.parent, f"NADS-{seed}", "plan.json"))["flows"]["pixels"]
        values |= {key: ours[key] for key in ("depth", "shared_training", "weight_decay")}
        values |= steps_for(values, budget, out.with_name(f"{out.name}-pilot"))
    shutil.rmtree(out, ignore_errors=True)
    metrics = fit(run := Run(Settings.parse(values | {"out": out})))
    row = {
        "bits": metrics["views"]["pixels"]["test_bits_per_dim"],
        "auroc": mean_aurocs(metrics),
        "pairs": {
            Path(k).stem: {s: x["auroc"] for s, x in v.items()}
            for k, v in metrics["outliers"].items()
        },
        "seconds": seconds(run),
        "distribution": read_json(run.result(SEARCH, "pixels"))["distribution"],
    }
    path.write_text(json.dumps(row))
    return row


def interval(values: Any) -> str:
    margin = (
        scipy.stats.sem(values) * scipy.stats.t.ppf(0.975, len(values) - 1)
        if len(values) > 1
        else 0
    )
    return f"{np.mean(values):.3f} ± {margin:.3f}"


def tell(rows: dict[str, dict[str, list[Row]]]) -> None:
    """Print a row for each method. Its lag and its AUROC are means over the sets, seed by seed."""
    names = list(rows["NADS"])
    print(f"| | {' | '.join(names)} | behind NADS | AUROC of default | of waic | CPU seconds |")
    ours = np.array([[row["bits"] for row in runs] for runs in rows["NADS"].values()])
    for method, by_set in rows.items():
        figures = np.array(
            [
                [
                    [r["bits"], r["auroc"]["default"], r["auroc"]["waic"], sum(r["seconds"])]
                    for r in runs
                ]
                for runs in by_set.values()
            ]
        )
        bits, default, waic, taken = np.moveaxis(figures, 2, 0)
        cells = [f"{value:.3f}" for value in bits.mean(1)]
        cells += [interval(x.mean(0)) for x in (bits - ours, default, waic)]
        print(f"| {method} | {' | '.join(cells)} | {taken.mean():.1f} |")
    for name, (run, *_) in rows["NADS"].items():
        for outliers, scores in run["pairs"].items():
            print(
                f"NADS, seed 0, {name} against {outliers}:",
                *(f"{k} {x:.4f}" for k, x in scores.items()),
            )


def plot(rows: dict[str, dict[str, list[Row]]], folder: Path) -> None:
    names, figure = list(rows["NADS"]), Figure((10, 3.4), layout="constrained")
    gains, found = figure.subplots(1, 2, width_ratios=(2.2, 1))
    glow = np.array([[row["bits"] for row in runs] for runs in rows["plain Glow"].values()])
    rivals = [method for method in rows if method != "plain Glow"]
    for k, method in enumerate(rivals):
        gain = glow - [[row["bits"] for row in runs] for runs in rows[method].values()]
        places = np.arange(len(names)) + 0.8 * ((k + 0.5) / len(rivals) - 0.5)
        gains.bar(places, gain.mean(1), 0.8 / len(rivals), label=method)
        gains.plot(places, gain, "k.", markersize=3)
    gains.axhline(0, color="black", linewidth=0.8)
    gains.set_xticks(range(len(names)), names)
    gains.set(ylabel="bits per dimension", title="Gain over plain Glow at equal time (dots: seeds)")
    gains.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=4, frameon=False, fontsize=8)

    choices = [[row["distribution"]["pixels"] for row in runs] for runs in rows["NADS"].values()]
    shares = np.mean([[choice["probabilities"] for choice in runs] for runs in choices], 1)
    for k, (value, colour) in enumerate(
        zip(choices[0][0]["values"], ("C9", "C6", "C7"), strict=True)
    ):
        found.barh(names, shares[:, k], left=shares[:, :k].sum(1), label=value, color=colour)
    found.set(title="The pixel map that NADS takes", xlim=(0, 1))
    found.invert_yaxis()
    found.legend(loc="upper center", bbox_to_anchor=(0.4, -0.1), ncols=3, frameon=False, fontsize=8)
    figure.savefig(folder / "equal-time.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=OUTLIERS, default=list(OUTLIERS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--settings", type=json.loads, default=SHORT, help="{} for the defaults")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    hardware.keep_freed_memory()
    ours, find = {"glow-on-the-kernel": GlowOnTheKernel, "fixed": Fixed}, spaces.find
    rows: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    with (
        patch.object(Board, "probabilities"),  # drawing would take as long as these short runs
        patch.object(Board, "likeliest"),
        patch.object(callbacks, "time", SimpleNamespace(perf_counter=time.process_time)),
        patch.object(spaces, "find", lambda what, name, _: find(what, name, ours)),
    ):
        methods = dict.fromkeys(["NADS", *options.methods])  # it sets the others' time
        for seed, name, method in itertools.product(range(options.seeds), options.sets, methods):
            rows[method][name].append(measured(options, name, seed, method))
    tell(rows)
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
