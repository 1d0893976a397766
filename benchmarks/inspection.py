"""The search for defects on a set in the MVTec layout, beside its peers. It resumes.

    python benchmarks/inspection.py ROOT WORK [--half report] [--methods nads fixed] [--seeds 0 1 2]

WORK keeps the backbone's features for all runs, so the times here are not those of a fit.
Each run prints a JSON line.
"""

import argparse
import json
from itertools import product
from typing import Any

import numpy as np
from feature_store import use_store
from halves import add_arguments, halves, pixel_auroc, ranking

from nni_nads import hardware
from nni_nads.data.reader import open_data
from nni_nads.detection.fitted import FittedDetector
from nni_nads.pipeline.run import Run
from nni_nads.pipeline.stages import fit
from nni_nads.settings import Settings

METHODS: dict[str, dict[str, Any]] = {
    "nads": {},
    "fixed": {"strategy": "fixed"},
    "uniform": {"strategy": "uniform", "members": 12},  # in about the time of a search and five
    "darts": {"strategy": "darts"},
    "nearest": {"strategy": "fixed", "members": 1},  # the nearest patches of block 9 at 448
    "likelihood": {"objective": "likelihood"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["nads"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--normal", type=int, help="fit on only so many good photos")
    parser.add_argument("--known", type=int, default=0, help="defective parts of the other half")
    parser.add_argument("--settings", type=json.loads, default={}, help="as a JSON object")
    options = parser.parse_args()
    hardware.keep_freed_memory()
    use_store(options.work / "features")

    tested, others = halves(options)
    is_bad = np.array([path.parent.name != "good" for path in tested])

    for seed, method in product(options.seeds, options.methods):
        rng = np.random.default_rng(seed)
        settings = METHODS[method] | options.settings | {"seed": seed}
        if options.normal:
            settings["max_items"] = options.normal
        chosen = rng.permutation(len(others))[: options.known]
        known = [others[k][rng.integers(len(others[k]))] for k in chosen] or None
        case = f"{options.root.name}-{options.normal}-{seed}"
        case += f"-{options.known}-{options.half}" * bool(known)
        name = f"{case}-{method}"
        run = Run(Settings.parse(settings | {"out": options.work / name}), known)
        if method != "likelihood":  # the others look at the same photos
            run.cache = options.work / f"{case}-cache"
        metrics = fit(run, open_data(options.root / "train/good"))

        detector = FittedDetector.load(run.folder)
        scored = detector.score(open_data(tested), heat=True)
        scores, threshold = scored.scores["default"], detector.threshold()
        figures = ranking(tested, scores) | {
            "recall": np.mean(scores[is_bad] > threshold),
            "false_alarms": np.mean(scores[~is_bad] > threshold),
            "pixel_auroc": pixel_auroc(options.root, tested, scored.heat),
        }
        members = metrics["views"].get("photo", {}).get("members")
        row = {"run": name, "half": options.half} | {k: round(v, 4) for k, v in figures.items()}
        print(json.dumps(row | {"members": members}), flush=True)


if __name__ == "__main__":
    main()
