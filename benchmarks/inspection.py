"""The search for defects on a set in the MVTec layout, beside its peers. It resumes.

    python benchmarks/inspection.py ROOT WORK [--half report] [--methods nads fixed] [--seeds 0 1 2]

Half of the test photos are for development and half for reporting, with each physical part on one
side. `--groups` is a CSV of `file,tile` for the good photos; defective ones with near numbers in
their names then count as one part. WORK keeps the backbone's features for all runs, so the times
here are not those of a fit. Each run prints a JSON line.
"""

import argparse
import csv
import json
from collections import defaultdict
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from feature_store import use_store
from PIL import Image
from sklearn.metrics import roc_auc_score

from nni_nads import hardware
from nni_nads.data.reader import open_data
from nni_nads.detection.fitted import FittedDetector
from nni_nads.pipeline.run import Run
from nni_nads.pipeline.stages import fit
from nni_nads.settings import Settings

NEAR = 400  # file numbers of one part lie closer than this
METHODS: dict[str, dict[str, Any]] = {
    "nads": {},
    "fixed": {"strategy": "fixed"},
    "uniform": {"strategy": "uniform", "members": 12},  # in about the time of a search and five
    "darts": {"strategy": "darts"},
    "nearest": {"strategy": "fixed", "members": 1},  # the nearest patches of block 9 at 448
    "likelihood": {"objective": "likelihood"},
}


def parts_of(folder: Path, groups: dict[str, int]) -> list[list[Path]]:
    paths = sorted(folder.iterdir())
    if not groups:
        return [[path] for path in paths]
    if folder.name == "good":
        labels = [groups[path.name] for path in paths]
    else:
        numbers = sorted((int(path.stem.rpartition("_")[2]), path) for path in paths)
        paths = [path for _, path in numbers]
        labels = list(accumulate((b - a > NEAR for (a, _), (b, _) in pairwise(numbers)), initial=0))
    parts = defaultdict(list)
    for label, path in zip(labels, paths, strict=True):
        parts[label].append(path)
    return [parts[label] for label in sorted(parts)]


def pixel_auroc(root: Path, paths: list[Path], heat: list[torch.Tensor]) -> float:
    """Over all pixels of all photos, good ones too; of those, every fourth each way."""
    truths, heats = [], []
    for path, own in zip(paths, heat, strict=True):
        width, height = Image.open(path).size
        mask = root / "ground_truth" / path.parent.name / f"{path.stem}_mask.png"
        truth = (
            np.array(Image.open(mask).convert("L")) if mask.exists() else np.zeros((height, width))
        )
        full = F.interpolate(own[None, None], (height, width), mode="bilinear")[0, 0]
        truths.append(truth[::4, ::4].ravel() > 127)
        heats.append(full[::4, ::4].flatten())
    return roc_auc_score(np.concatenate(truths), torch.cat(heats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--groups", type=Path)
    parser.add_argument("--half", choices=["development", "report"], default="development")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["nads"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--normal", type=int, help="fit on only so many good photos")
    parser.add_argument("--known", type=int, default=0, help="defective parts of the other half")
    parser.add_argument("--settings", type=json.loads, default={}, help="as a JSON object")
    options = parser.parse_args()
    hardware.keep_freed_memory()
    use_store(options.work / "features")

    rows = csv.DictReader(options.groups.read_text().splitlines()) if options.groups else ()
    groups = {row["file"]: int(row["tile"]) for row in rows}
    kinds = [parts_of(folder, groups) for folder in sorted((options.root / "test").iterdir())]
    own = int(options.half == "report")
    tested = [path for parts in kinds for part in parts[own::2] for path in part]
    others = [
        part for parts in kinds for part in parts[1 - own :: 2] if part[0].parent.name != "good"
    ]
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
        figures = {
            "auroc": roc_auc_score(is_bad, scores),
            "recall_at_5": np.mean(scores[is_bad] > np.quantile(scores[~is_bad], 0.95)),
            "recall": np.mean(scores[is_bad] > threshold),
            "false_alarms": np.mean(scores[~is_bad] > threshold),
            "pixel_auroc": pixel_auroc(options.root, tested, scored.heat),
        }
        members = metrics["views"].get("photo", {}).get("members")
        row = {"run": name, "half": options.half} | {k: round(v, 4) for k, v in figures.items()}
        print(json.dumps(row | {"members": members}), flush=True)


if __name__ == "__main__":
    main()
