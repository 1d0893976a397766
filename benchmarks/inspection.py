"""The default detector on one half of each inspection set's test photos. It resumes.

    python benchmarks/inspection.py WORK ROOT ... [--half report] [--seeds 3] [--normal 120]

Each ROOT is in the MVTec layout. WORK gets each detector and its figures, which are printed too.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from halves import DEVELOPMENT, HALVES, good_photos, halves, pixel_auroc, ranking

from nni_nads import Detector
from nni_nads.common import hardware


def measured(root: Path, seed: int, options: argparse.Namespace) -> dict[str, float]:
    tested, other_parts = halves(root, options.half)
    settings, rng = options.settings | {"seed": seed}, np.random.default_rng(seed)
    if options.known:  # one photo of each of some defective parts of the other half
        parts = [other_parts[k] for k in rng.permutation(len(other_parts))[: options.known]]
        settings["defects"] = [part[rng.integers(len(part))] for part in parts]
    start = time.process_time()
    detector = Detector(**settings).fit(good_photos(root, options.normal, seed))
    fitted, found = time.process_time(), detector.inspect(tested)
    detector.save(options.work / f"{root.name}-{options.half}-{seed}")
    is_bad = np.array([path.parent.name != "good" for path in tested])
    figures = {
        "auroc": ranking(tested, found.score)["auroc"],
        "recall": found.outlier[is_bad].mean(),
        "false_alarms": found.outlier[~is_bad].mean(),
        "fit_cpu_seconds": fitted - start,
    }
    if (root / "ground_truth").exists():
        figures["pixel_auroc"] = pixel_auroc(root, tested, list(map(torch.from_numpy, found.heat)))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("roots", type=Path, nargs="+")
    parser.add_argument("--half", choices=HALVES, default=DEVELOPMENT)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--normal", type=int, help="how many good photos to fit on, if not all")
    parser.add_argument("--known", type=int, help="how many defects to fit with")
    parser.add_argument("--settings", type=json.loads, default={}, help="as a JSON object")
    options = parser.parse_args()
    hardware.keep_freed_memory()
    options.work.mkdir(parents=True, exist_ok=True)
    for root in options.roots:
        rows = []
        for seed in range(options.seeds):
            if not (path := options.work / f"{root.name}-{options.half}-{seed}.json").exists():
                path.write_text(json.dumps(measured(root, seed, options)))
            rows.append(json.loads(path.read_text()))
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        cells = (
            f"{key} {np.mean(x):.3f} ({min(x):.3f} to {max(x):.3f})" for key, x in columns.items()
        )
        print(f"{root.name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
