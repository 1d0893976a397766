"""Where and how to look for defects in a photo."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from nni.nas.nn.pytorch import LayerChoice, ModelSpace
from torch import Tensor, nn


class Pick(nn.Module):
    """One candidate's part of a table, whose next axis runs over the candidates."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, table: Tensor) -> Tensor:
        return table[:, self.index]


class DefectSpace(ModelSpace):
    """log p(y | x, a), where the label y says whether the photo x is normal.

    Likelihoods of different features do not compare, but those of a label do. An architecture a
    chooses a scale, a layer, a context, a base density and a pooling. Each base density has a
    closed-form fit to the normal photos, so an example is a table of its score under every
    architecture, of shape (*candidates, 4). The last axis holds that score, the label as -1 or 1,
    the example's weight, and the architecture's cost in nats.

    The coupling cell depends on all these choices, so each member searches its own, in
    `FeatureMapSpace`.
    """

    dimensions = 1  # the likelihood is of one label

    def __init__(self, choices: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        self.choices = nn.Sequential()
        for label, names in choices.items():
            picks = {name: Pick(k) for k, name in enumerate(names)}
            self.choices.append(LayerChoice(picks, label=label) if len(picks) > 1 else Pick(0))
        self.slope = nn.Parameter(torch.tensor(2.0))
        self.offset = nn.Parameter(torch.tensor(-2.0))

    def forward(self, table: Tensor) -> Tensor:
        score, label, weight, cost = self.choices(table).unbind(1)
        logit = F.softplus(self.slope) * score + self.offset
        return weight * F.logsigmoid(label * logit) - cost
