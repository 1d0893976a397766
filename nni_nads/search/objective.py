"""What the search maximises, and its gradient in the logits when the draws are hard."""

from collections.abc import Callable

import torch
from torch import Tensor

# From log-likelihoods of shape (draws, batch) to a value for each example, or one for the batch.
Objective = Callable[[Tensor], Tensor]

_STAND_INS = 3  # the other draws that a baseline is averaged over


def floored(log_likelihoods: Tensor, lag: float) -> Tensor:
    """Raise each value that is more than `lag` below its example's best draw to that floor.

    A candidate that does not suit the shared weights can blow a deep flow up, to 1e20 nats. Such a
    draw still counts against its candidates, but it neither moves the weights nor drowns the rest.
    """
    return log_likelihoods.maximum(log_likelihoods.detach().amax(0) - lag)


def score_function(objective: Objective, log_likelihoods: Tensor, log_probs: Tensor) -> Tensor:
    """Return a zero-valued term whose gradient in the logits is the objective's REINFORCE estimate.

    Hard draws have no gradient of their own. A draw's reward is the objective less what it would
    be if another of the draws took its place. That baseline does not depend on the draw, so the
    estimate is unbiased.
    """
    values, count = log_likelihoods.detach(), len(log_likelihoods)
    rows = range(count)

    def without(m: int) -> Tensor:
        stand_ins = [(m + k) % count for k in rows[1 : 1 + _STAND_INS]]
        swaps = ([k if row == m else row for row in rows] for k in stand_ins)
        others = [objective(values[swap]).mean() for swap in swaps]
        return torch.stack(others).mean() if others else values.new_zeros(())

    advantages = objective(values).mean() - torch.stack([without(m) for m in rows])
    return (advantages * (log_probs - log_probs.detach())).sum()
