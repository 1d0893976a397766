"""The good, made and known bad items that judge a search, and the likelihood of their labels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.stats
from sklearn.linear_model import LogisticRegression

# What finds made flaws best need not find real ones best. So each choice in which a member departs
# from the plain one must gain this much, in nats an item. Known defects can halve it.
_DOUBT = 0.03
_KNOWN_HALF = 3  # so many known defects weigh as much as all made ones


class Jury(NamedTuple):
    """The judged items: good ones first."""

    names: list[str]
    labels: np.ndarray  # -1 for a good item, and 1 for an outlier
    weights: np.ndarray  # their mean is 1, and the good items have half
    doubt: float
    has_known: bool

    @classmethod
    def of(cls, judged: Mapping[str, list[str]]) -> "Jury":
        known = len(judged["known"]) / (len(judged["known"]) + _KNOWN_HALF)
        shares = {"good": 0.5, "made": 0.5 * (1 - known), "known": 0.5 * known}
        kinds = [kind for kind in shares for _ in judged[kind]]
        return cls(
            names=[name for kind in shares for name in judged[kind]],
            labels=np.array([-1 if kind == "good" else 1 for kind in kinds]),
            weights=np.array([len(kinds) * shares[kind] / len(judged[kind]) for kind in kinds]),
            doubt=_DOUBT * (1 - known / 2),
            has_known=known > 0,
        )

    @property
    def good(self) -> int:
        return int((self.labels < 0).sum())

    def deviations(self, scores: np.ndarray) -> np.ndarray:
        """From the good items' scores, with far ones drawn in."""
        normal = scores[: self.good]
        return np.arcsinh((scores - normal.mean()) / max(1e-3, float(normal.std())))

    @staticmethod
    def is_gain(differences: np.ndarray, errors: float = 2) -> bool:
        """Whether these differences of log-likelihoods exceed so many standard errors."""
        return bool(differences.mean() > errors * scipy.stats.sem(differences))

    def log_likelihoods(self, scores: np.ndarray) -> np.ndarray:
        """Each item's weighted log p(y | score), under the logistic function that fits best."""
        model = LogisticRegression().fit(scores[:, None], self.labels, self.weights)
        # A score that ranks outliers lowest detects nothing.
        logits = model.decision_function(scores[:, None]) * (model.coef_.item() > 0)
        return -self.weights * np.logaddexp(0, -self.labels * logits)


def in_bits(log_likelihoods: np.ndarray) -> float:
    """The log-loss a label: 0 tells good from bad without fail, and 1 is a guess."""
    return float(-log_likelihoods.mean() / np.log(2))
