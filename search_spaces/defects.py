"""Where and how to look for defects: a whole detector, member by member."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product

import torch
import torch.nn.functional as F
from nni.nas.nn.pytorch import LayerChoice, ModelSpace
from torch import Tensor, nn

from nni_nads.detection.pooling import HOTTEST, hottest_mean
from nni_nads.detection.spec import MemberSpec, label_of
from nni_nads.pipeline.objective import OFFSET, SLOPE, Labels


class Pick(nn.Module):
    """One candidate, as its one-hot vector. A strategy that mixes candidates gets their shares."""

    one_hot: Tensor

    def __init__(self, index: int, count: int) -> None:
        super().__init__()
        self.register_buffer("one_hot", torch.eye(count)[index], persistent=False)

    def forward(self) -> Tensor:
        return self.one_hot


class DefectSpace(ModelSpace):
    """log p(y | x, a), where the label y says whether the item x is normal.

    Likelihoods of different features do not compare, but those of a label do. An architecture a is
    a detector. Each of its members has a scale, an extractor, a context, a density and a pooling,
    and is judged by what it adds to the others.

    Args:
        choices: The candidates for each of those, the scales first.
        maps: `(*candidates, items, positions)`. Densities are fitted to normal items beforehand, so
            an example is only the number of an item.
    """

    dimensions = 1  # the likelihood is of one label
    maps: Tensor
    sights: Tensor

    def __init__(
        self, choices: Mapping[str, Sequence[str]], members: int, maps: Tensor, labels: Labels
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(
            nn.ModuleList(_choice(label_of(field, k), names) for field, names in choices.items())
            for k in range(members)
        )
        self.labels = labels
        self.register_buffer("maps", maps.flatten(0, -3), persistent=False)
        self.register_buffer("sights", _sights(choices), persistent=False)
        self.slope = nn.Parameter(torch.tensor(SLOPE))
        self.offset = nn.Parameter(torch.tensor(OFFSET))

    def forward(self, items: Tensor) -> Tensor:
        scores = self.labels.scores(self.peaks())
        logits = F.softplus(self.slope) * scores + self.offset
        return self.labels.log_likelihoods(logits)[items]

    def peaks(self) -> Tensor:
        """Each item's score, as `nni_nads.detection.pooling.peak` joins the members."""
        members = [[choice() for choice in own] for own in self.members.children()]  # type: ignore[attr-defined]
        shares = torch.stack([reduce(torch.kron, own) for own in members]).mean(0)
        peaks = []
        for own in shares * self.sights:
            if len(used := own.nonzero()[:, 0]):
                total = torch.tensordot(own[used], self.maps[used].float(), 1)
                peaks.append(hottest_mean(total, HOTTEST))
        return torch.stack(peaks).sum(0)


def _sights(choices: Mapping[str, Sequence[str]]) -> Tensor:
    """A row for each, which says what candidates have it."""
    rows = (dict(zip(choices, own, strict=True)) for own in product(*choices.values()))
    sights = [MemberSpec.model_validate(row).sight for row in rows]
    return torch.tensor([[own == sight for own in sights] for sight in dict.fromkeys(sights)])


def _choice(label: str, names: Sequence[str]) -> nn.Module:
    picks = {name: Pick(k, len(names)) for k, name in enumerate(names)}
    return LayerChoice(picks, label=label) if len(picks) > 1 else Pick(0, 1)
