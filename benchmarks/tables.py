"""A set's table, as benchmarks/candidates.py wrote it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from nni_nads.detection.pooling import HOTTEST, peak
from nni_nads.detection.spec import MemberSpec
from nni_nads.files import read_json
from nni_nads.pipeline.cache import Entry
from nni_nads.pipeline.objective import OFFSET, SLOPE, Labels
from nni_nads.pipeline.plan import PHOTO, Plan
from nni_nads.tensors import read_tensors


def labels_of(**counts: int) -> Labels:
    counts = {"varied": 0, "synthetic": 0, "known": 0} | counts
    return Labels.of({kind: [Entry(kind, (0,) * count)] for kind, count in counts.items()})


class Table:
    """Its items are those that a search is judged by, and then the test photos."""

    def __init__(self, folder: Path) -> None:
        self.name, self.plan = folder.name, Plan.read(folder / "run/plan.json")
        self.ensemble, items = self.plan.ensembles[PHOTO], read_json(folder / "items.json")
        self.maps = read_tensors(folder / "maps.safetensors")["maps"]
        self.counts = {
            kind: len(items["listing"][kind]) for kind in ("good", "varied", "synthetic")
        }
        self.labels = labels_of(**self.counts)
        self.searched = np.arange(sum(self.counts.values()))
        self._is_bad, self._half = np.array(items["is_bad"]), np.array(items["half"])

    def tested(self, half: str) -> tuple[np.ndarray, np.ndarray]:
        """The good and the defective items."""
        good, bad = (
            len(self.searched) + np.flatnonzero((self._half == half) & own)
            for own in (~self._is_bad, self._is_bad)
        )
        return good, bad

    def peaks(self, members: Sequence[MemberSpec], items: np.ndarray) -> Tensor:
        choices, maps = self.ensemble.choices, []
        for member in members:
            index = tuple(own.index(str(getattr(member, key))) for key, own in choices.items())
            maps.append(self.maps[index][torch.from_numpy(items)].float())
        return peak(maps, [member.sight for member in members], HOTTEST)

    def log_likelihood(
        self, members: Sequence[MemberSpec], labels: Labels, items: np.ndarray
    ) -> float:
        """Of the labels, in nats an item."""
        scores = labels.scores(self.peaks(members, items))
        return float(labels.log_likelihoods(SLOPE * scores + OFFSET).mean())

    def real_log_likelihood(self, members: Sequence[MemberSpec], half: str) -> float:
        """Of the labels of that half's test photos."""
        good, bad = self.tested(half)
        labels = labels_of(good=len(good), synthetic=len(bad))
        return self.log_likelihood(members, labels, np.concatenate([good, bad]))

    def auroc(self, members: Sequence[MemberSpec], good: np.ndarray, bad: np.ndarray) -> float:
        is_bad = np.repeat([False, True], [len(good), len(bad)])
        return roc_auc_score(is_bad, self.peaks(members, np.concatenate([good, bad])))


def read_tables(work: Path) -> list[Table]:
    return [Table(path.parent) for path in sorted(work.glob("tables/*/items.json"))]
