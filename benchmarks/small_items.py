"""`nads compare` on small images and rows, beside three baselines. It resumes.

    python benchmarks/small_items.py WORK [--half report] [--cases mnist]

The MNIST family is read from NADS_DATA. Even test items are for development, and odd ones for
reporting.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from halves import DEVELOPMENT, HALVES
from sklearn import datasets
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import NearestNeighbors

from nni_nads.comparison.entries import compare
from nni_nads.comparison.grid import Comparison
from nni_nads.data.reader import open_data
from nni_nads.evaluation.metrics import separation

Case = tuple[np.ndarray, np.ndarray, np.ndarray]  # to fit on, inliers and outliers
TESTED = 4000  # a side, both halves together


def images(*names: str) -> Case:
    fitted, good, bad = (
        source.read(range(len(source)), source.shape).values.numpy()
        for source in map(open_data, names)
    )
    return fitted, good[:TESTED], bad[:TESTED]


def rows(load: Callable[..., tuple[np.ndarray, np.ndarray]], normal: list[int]) -> Case:
    x, y = load(return_X_y=True)
    good = np.random.default_rng(0).permutation(x[np.isin(y, normal)])
    return good[len(good) // 3 :], good[: len(good) // 3], x[~np.isin(y, normal)]


def amounts() -> Case:
    """Made rows of three causes, ten of whose 19 columns are log-normal. One is off in a fault."""
    rng = np.random.default_rng(0)
    x = 0.6 * rng.normal(size=(1700, 3)) @ rng.normal(size=(3, 19))
    x += 0.15 * rng.normal(size=x.shape)
    x[range(1300, 1700), rng.integers(19, size=400)] += rng.choice([-2, 2], 400)
    x[:, :10] = np.exp(2 * x[:, :10])
    return x[:500], x[500:1300], x[1300:]


CASES = {
    "mnist": partial(images, "mnist:train@0-4", "mnist:test@0-4", "mnist:test@5-9"),
    "fashion": partial(
        images, "fashion-mnist:train@0-4", "fashion-mnist:test@0-4", "fashion-mnist:test@5-9"
    ),
    "fashion-mnist": partial(images, "fashion-mnist:train", "fashion-mnist:test", "mnist:test"),
    "digit-rows": partial(rows, datasets.load_digits, [0, 1, 2, 3, 4]),
    "cancer-rows": partial(rows, datasets.load_breast_cancer, [1]),
    "wine-rows": partial(rows, datasets.load_wine, [0, 1]),
    "amounts": amounts,
}


def baselines(fitted: np.ndarray, good: np.ndarray, bad: np.ndarray) -> dict[str, float]:
    """Return the AUROCs of the nearest item, by two distances, and of an isolation forest."""
    fitted, *tested = (x.reshape(len(x), -1).astype("f") for x in (fitted[:20_000], good, bad))
    forest = IsolationForest(random_state=0).fit(fitted)
    scores = {"isolation forest": [-forest.score_samples(x) for x in tested]}
    for metric in ("cosine", "euclidean"):
        nearest = NearestNeighbors(n_neighbors=1, metric=metric).fit(fitted)
        scores[f"nearest, {metric}"] = [nearest.kneighbors(x)[0][:, 0] for x in tested]
    return {name: round(separation(*pair)["auroc"], 4) for name, pair in scores.items()}


def saved(path: Path, items: np.ndarray) -> str:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, items)
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--half", choices=HALVES, default=DEVELOPMENT)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", default=["nads"])
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--settings", type=json.loads, default={}, help="as a JSON object")
    options = parser.parse_args()

    first = int(options.half == "report")
    for case in options.cases:
        fitted, good, bad = CASES[case]()
        good, bad, name = good[first::2], bad[first::2], f"{case}-{options.half}"
        print(f"{case}: {baselines(fitted, good, bad)}")
        values = {"features": "auto", "methods": options.methods, "seeds": options.seeds}
        for key, items in {"data": fitted, "inliers": good, "outliers": bad}.items():
            values[key] = saved(options.work / "sets" / name / f"{key}.npy", items)
        values |= options.settings | {"out": options.work / name}
        print(compare(Comparison.parse(values, Path.cwd())), flush=True)


if __name__ == "__main__":
    main()
