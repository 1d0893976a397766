"""The two halves of a set's test photos, and the figures on one. Imports nothing of the project.

One half is for development and one for reporting, with each physical part on one side.
"""

import csv
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score

HALVES = DEVELOPMENT, REPORT = "development", "report"
NEAR = 400  # file numbers of one part lie closer than this

Part = list[Path]


def halves(root: Path, half: str) -> tuple[list[Path], list[Part]]:
    """Return the test photos of one half, and the defective parts of the other."""
    groups, first = groups_of(root), int(half == REPORT)
    kinds = [parts_of(folder, groups) for folder in sorted((root / "test").iterdir())]
    tested = [path for parts in kinds for part in parts[first::2] for path in part]
    others = [part for parts in kinds for part in parts[1 - first :: 2]]
    return tested, [part for part in others if part[0].parent.name != "good"]


def good_photos(root: Path, count: int | None, seed: int) -> list[Path]:
    """Draw `count` of the photos to fit on, or all, with one of each part first."""
    rng, parts = np.random.default_rng(seed), parts_of(root / "train/good", groups_of(root))
    ranked = [(k, rng.random(), p) for part in parts for k, p in enumerate(rng.permutation(part))]
    return [path for *_, path in sorted(ranked)[:count]]


def groups_of(root: Path) -> dict[str, int]:
    """Read the part that each good photo shows, if NAME-groups.csv lies beside the set.

    Defective photos with near numbers in their names then count as one part.
    """
    path = root.with_name(f"{root.name}-groups.csv")
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else ()
    return {row["file"]: int(row["tile"]) for row in rows}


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


def ranking(paths: list[Path], scores: np.ndarray) -> dict[str, float]:
    is_bad = np.array([path.parent.name != "good" for path in paths])
    return {
        "auroc": roc_auc_score(is_bad, scores),
        "recall_at_5": np.mean(scores[is_bad] > np.quantile(scores[~is_bad], 0.95)),
    }


def pixel_auroc(root: Path, paths: list[Path], heat: list[torch.Tensor]) -> float:
    """Over all pixels of all photos, good ones too; of those, every fourth each way."""
    truths, heats = [], []
    for path, values in zip(paths, heat, strict=True):
        width, height = Image.open(path).size
        mask = root / "ground_truth" / path.parent.name / f"{path.stem}_mask.png"
        truth = (
            np.array(Image.open(mask).convert("L")) if mask.exists() else np.zeros((height, width))
        )
        full = F.interpolate(values[None, None], (height, width), mode="bilinear")[0, 0]
        truths.append(truth[::4, ::4].ravel() > 127)
        heats.append(full[::4, ::4].flatten())
    return roc_auc_score(np.concatenate(truths), torch.cat(heats))
