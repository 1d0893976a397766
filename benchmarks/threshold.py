"""How the threshold holds on inspection sets: over splits, with bad photos, and in a mixed folder.

    python benchmarks/threshold.py CASE WORK ROOT ... [--settings JSON]

splits: the false alarms of 20 fits, each to a random two thirds of the good photos' groups.
clean, dirty: a fit to the good photos, or with 5% of those replaced by real defects. Both are
    tested without those defects.
mixed: one fit to all the sets, tested on each.

Each ROOT is in the MVTec layout. WORK keeps the backbone's features, and each result as JSON.
"""

import argparse
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from feature_store import use_store
from PIL import Image
from scipy.stats import betabinom
from sklearn.metrics import roc_auc_score

from nni_nads import Detector
from nni_nads.common import hardware
from nni_nads.data.groups import groups_of, summaries
from nni_nads.data.masks import read_mask, stretched
from nni_nads.data.reader import open_data
from nni_nads.data.repeats import Repeats

Row = dict[str, Any]
SPLITS, SPOILT = 20, 0.05


def photos(root: Path, most: int) -> tuple[list[Path], list[Path], list[Path], list[Path]]:
    """To fit on, to spoil those with, and good and bad ones to test on."""
    training, good = (sorted((root / part / "good").iterdir()) for part in ("train", "test"))
    bad = [path for path in sorted((root / "test").glob("*/*")) if path.parent.name != "good"]
    training, rng = training[:most], np.random.default_rng(0)
    spoiling = [bad[k] for k in rng.permutation(len(bad))[: round(SPOILT * len(training))]]
    bad = [path for path in bad if path not in spoiling]
    return training, spoiling, good[:most], bad[:: -(-len(bad) // most)]


def tested(detector: Detector, root: Path, good: list[Path], bad: list[Path]) -> Row:
    found, is_bad = detector.inspect(good + bad), np.repeat([False, True], [len(good), len(bad)])
    overlaps = []
    for path, mask in zip(bad, found.mask[len(good) :], strict=True):
        truth = root / "ground_truth" / path.parent.name / f"{path.stem}_mask.png"
        if truth.exists() and (truth := stretched(read_mask(truth), mask.shape)).any():
            overlaps.append((truth & mask).sum() / (truth | mask).sum())
    spec = detector.ensemble_.spec
    return {
        "set": root.name,
        "auroc": roc_auc_score(is_bad, found.score),
        "recall": found.outlier[is_bad].mean(),
        "false_alarms": found.outlier[~is_bad].mean(),
        "mask_iou": np.median(overlaps) if overlaps else None,
        "calibration": len(spec.calibration["default"]),
        "kinds": detector.ensemble_.thresholds.groups,
    }


def splits(root: Path, most: int, settings: Row) -> Iterator[Row]:
    """Yield the false alarms, and how often their count agrees with the range that `fit` states.

    The count is a sample, so it agrees if it lies in the middle 90% of the beta-binomial law.
    """
    training, _, good, _ = photos(root, most)
    images = [np.array(Image.open(path)) for path in training + good[: most // 2]]
    found = dict(enumerate(summaries(open_data(images), None)))
    groups = groups_of(Repeats({k: summary.content for k, summary in found.items()}), found)
    rates, agreed = [], []
    for seed in range(SPLITS):
        rng = np.random.default_rng(seed)
        order = rng.permutation(list(set(groups.values())))
        fitted = set(order[: 2 * len(order) // 3])
        detector = Detector(seed=seed, **settings).fit(
            [images[i] for i in groups if groups[i] in fitted]
        )
        flags = detector.predict([images[i] for i in groups if groups[i] not in fitted]) == -1
        ranks, rate = 1 + sum(detector.ensemble_.thresholds.groups), detector.false_alarm_rate
        low, high = betabinom(len(flags), rate * ranks, (1 - rate) * ranks).interval(0.9)
        rates.append(flags.mean())
        agreed.append(low <= flags.sum() <= high)
    figures = {
        "mean": np.mean(rates),
        "deviation": np.std(rates, ddof=1),
        "agreed": np.mean(agreed),
    }
    yield {"set": root.name, "tested": len(flags), **figures}


def results(case: str, roots: list[Path], most: int, settings: Row) -> Iterator[Row]:
    parts = {root: photos(root, most) for root in roots}
    if case == "mixed":
        detector = Detector(**settings).fit([path for split in parts.values() for path in split[0]])
    for root, (training, spoiling, good, bad) in parts.items():
        if case == "splits":
            yield from splits(root, most, settings)
            continue
        if case != "mixed":
            spoilt = spoiling + training[len(spoiling) :] if case == "dirty" else training
            detector = Detector(**settings).fit(spoilt)
        yield tested(detector, root, good, bad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=["splits", "clean", "dirty", "mixed"])
    parser.add_argument("work", type=Path)
    parser.add_argument("roots", type=Path, nargs="+")
    parser.add_argument("--most", type=int, default=160, help="photos of each part of a set")
    parser.add_argument("--settings", type=json.loads, default={}, help="as a JSON object")
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("nni_nads").setLevel(
        logging.ERROR if options.case == "splits" else logging.INFO
    )
    hardware.keep_freed_memory()
    use_store(options.work / "features")
    for row in results(options.case, options.roots, options.most, options.settings):
        with (options.work / "threshold.jsonl").open("a") as file:
            print(line := json.dumps({"case": options.case, **options.settings, **row}), file=file)
        print(line, flush=True)


if __name__ == "__main__":
    main()
