"""What the search for defects raises: the likelihood of labels that say normal or anomalous."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ..detection.pooling import HOTTEST, moments_of, peak, pooled, robust_moments
from ..detection.spec import MemberSpec
from .cache import Entry, Listing
from .fitting import Maps

# What finds synthetic anomalies best need not find real ones best. So all of them together weigh
# only as much as so many known defects.
_SYNTHETIC_WORTH = 10
_PRIOR_WORTH, _FEW_GOOD = 3, 10  # in known defects; and the good items that halve what labels say
# Some "good" photos hold a blemish, and some synthetic anomalies cannot be seen. A search that
# believed every label would choose the members that are blind to blemishes.
_WRONG_LABELS = 0.05
SLOPE, OFFSET = 3.0, -3.6  # from a score to the log-odds of an anomaly, until they are learned


class Labels(NamedTuple):
    """Of the items that a search is judged by: good ones first."""

    entries: list[Entry]
    good_entries: int  # that are as they were taken
    signs: Tensor  # -1 for a good item, and 1 for an anomaly
    weights: Tensor  # their mean is 1, and the good items have half
    evidence: float  # what they all count for, where the prior counts for 1

    @classmethod
    def of(cls, listing: Listing) -> Self:
        kinds = ("good", "varied", "synthetic", "known")
        good, varied, synthetic, known = (sum(len(e.items) for e in listing[k]) for k in kinds)
        counts, worth = torch.tensor([good + varied, synthetic, known]), _SYNTHETIC_WORTH + known
        shares = torch.tensor([1, _SYNTHETIC_WORTH / worth, known / worth]) / 2
        return cls(
            entries=[entry for kind in kinds for entry in listing[kind]],
            good_entries=len(listing["good"]),
            signs=torch.tensor([-1, 1, 1]).repeat_interleave(counts),
            weights=(counts.sum() * shares / counts).repeat_interleave(counts),
            evidence=worth / _PRIOR_WORTH * good / (good + _FEW_GOOD),
        )

    def pooled(self, maps: Maps, member: MemberSpec) -> Maps:
        """A member's maps, on the scale of the good items'."""
        moments = moments_of(maps[: self.good_entries], member.pooling, member.weight)
        return [pooled(own, member.pooling, moments) for own in maps]

    def scores(self, peaks: Tensor) -> Tensor:
        """In deviations of the good items'. Far ones are drawn in."""
        median, deviation = robust_moments(peaks[self.signs < 0])
        return ((peaks - median) / deviation.clamp_min(1e-3)).asinh()

    def log_likelihoods(self, logits: Tensor) -> Tensor:
        """Each item's weighted log p(y | x), given the log-odds that it is an anomaly."""
        right = torch.sigmoid(self.signs.to(logits) * logits)
        return self.weights.to(logits) * (_WRONG_LABELS + (1 - 2 * _WRONG_LABELS) * right).log()

    def peaks(self, maps: Sequence[Maps], members: Sequence[MemberSpec]) -> Tensor:
        """Each item's score under members with these maps."""
        ready = [self.pooled(own, member) for own, member in zip(maps, members, strict=True)]
        sights = [member.sight for member in members]
        return torch.cat([peak(own, sights, HOTTEST) for own in zip(*ready, strict=True)])

    def bits(self, maps: Sequence[Maps], members: Sequence[MemberSpec]) -> float:
        """The log-loss of members with these maps: near 0 tells good from bad; 1 is a guess."""
        scores = self.scores(self.peaks(maps, members))[:, None].numpy()
        model = LogisticRegression().fit(scores, self.signs.numpy(), self.weights.numpy())
        # A score that ranks anomalies lowest detects nothing.
        logits = torch.tensor(model.decision_function(scores) * (model.coef_.item() > 0))
        return float(-self.log_likelihoods(logits).mean() / np.log(2))
