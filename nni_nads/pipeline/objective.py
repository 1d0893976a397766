"""What the search for defects raises: the likelihood of labels that say normal or anomalous."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.stats
import torch
from sklearn.linear_model import LogisticRegression

from ..detection.ensemble import peak
from ..detection.member import moments_of, pooled
from ..detection.spec import MemberSpec
from .cache import Entry, Listing
from .fitting import Maps

HOTTEST = 3  # positions, whose mean is a map's peak
# What finds synthetic anomalies best need not find real ones best. So each choice in which a member
# departs from the default must gain this much, in nats an item. Known defects can halve it.
_PENALTY = 0.03
_KNOWN_HALF = 3  # so many known defects weigh as much as all synthetic ones


class Labels(NamedTuple):
    """Of the items that a search is judged by: good ones first."""

    entries: list[Entry]
    good_entries: int
    signs: np.ndarray  # -1 for a good item, and 1 for an anomaly
    weights: np.ndarray  # their mean is 1, and the good items have half
    penalty: float
    has_known: bool

    @classmethod
    def of(cls, listing: Listing) -> Self:
        kinds = ("good", "synthetic", "known")
        counts = np.array([sum(len(entry.items) for entry in listing[kind]) for kind in kinds])
        known = counts[2] / (counts[2] + _KNOWN_HALF)
        shares = np.array([0.5, 0.5 * (1 - known), 0.5 * known])
        return cls(
            entries=[entry for kind in kinds for entry in listing[kind]],
            good_entries=len(listing["good"]),
            signs=np.repeat([-1, 1, 1], counts),
            weights=np.repeat(counts.sum() * shares / counts.clip(1), counts),
            penalty=_PENALTY * (1 - known / 2),
            has_known=bool(known),
        )

    def pooled(self, maps: Maps, member: MemberSpec) -> Maps:
        """A member's maps, in deviations of the good items'."""
        moments = moments_of(maps[: self.good_entries], member.pooling)
        return [pooled(own, member.pooling, moments) for own in maps]

    def scores(self, maps: Sequence[Maps], members: Sequence[MemberSpec]) -> np.ndarray:
        """An ensemble's, given its members' `pooled` maps. Far ones are drawn in."""
        scales = [member.scale for member in members]
        peaks = torch.cat([peak(own, scales, HOTTEST) for own in zip(*maps, strict=True)])
        scores = peaks.double().numpy()
        normal = scores[self.signs < 0]
        return np.arcsinh((scores - normal.mean()) / max(1e-3, float(normal.std())))

    def log_likelihoods(self, scores: np.ndarray) -> np.ndarray:
        """Each item's weighted log p(y | score), under the logistic function that fits best."""
        model = LogisticRegression().fit(scores[:, None], self.signs, self.weights)
        # A score that ranks anomalies lowest detects nothing.
        logits = model.decision_function(scores[:, None]) * (model.coef_.item() > 0)
        return -self.weights * np.logaddexp(0, -self.signs * logits)

    def explained_by(self, maps: Sequence[Maps], members: Sequence[MemberSpec]) -> np.ndarray:
        """The `log_likelihoods` under members with these maps."""
        ready = [self.pooled(own, member) for own, member in zip(maps, members, strict=True)]
        return self.log_likelihoods(self.scores(ready, members))


def is_gain(differences: np.ndarray, errors: float = 2) -> bool:
    """Whether these differences of log-likelihoods exceed so many standard errors."""
    return bool(differences.mean() > errors * scipy.stats.sem(differences))


def in_bits(log_likelihoods: np.ndarray) -> float:
    """The log-loss a label: 0 tells good from bad without fail, and 1 is a guess."""
    return float(-log_likelihoods.mean() / np.log(2))
