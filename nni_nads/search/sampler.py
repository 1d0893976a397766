"""The learnable logits of the architecture distribution p(a), and sampling from them."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import NadsError
from .distribution import ArchitectureDistribution
from .mixed import Draws, MixedChoice

_IMPOSSIBLE = -1e4  # a finite logit whose probability is exactly zero
_RIDGE = 1.0  # as much as one draw, so that a candidate that was hardly drawn counts as average


class ArchitectureSampler(nn.Module):
    """Holds all logits in one matrix, with a row for each choice, padded to the longest.

    The logits start at those of `prior`, and uniform for any choice that the prior lacks.
    """

    possible: Tensor
    log_prior: Tensor

    def __init__(
        self, values: Mapping[str, Sequence[Any]], prior: ArchitectureDistribution | None = None
    ) -> None:
        super().__init__()
        self.values = dict(values)
        lengths = torch.tensor([len(options) for options in values.values()])
        self.register_buffer("possible", torch.arange(int(lengths.max())) < lengths[:, None])
        self.logits = nn.Parameter(torch.zeros(self.possible.shape))
        self.register_buffer("log_prior", torch.zeros(self.possible.shape), persistent=False)
        self.start_at(prior or ArchitectureDistribution({}))

    @torch.no_grad()
    def start_at(self, prior: ArchitectureDistribution) -> None:
        for label, row in _prior_logits(prior, self.values).items():
            self.logits[list(self.values).index(label), : len(row)] = row
        self.log_prior.copy_(self.log_probabilities())

    def log_probabilities(self, logits: Tensor | None = None) -> Tensor:
        logits = self.logits if logits is None else logits.to(self.logits)
        return logits.masked_fill(~self.possible, _IMPOSSIBLE).log_softmax(-1)

    def entropy(self) -> Tensor:
        """Return the mean entropy of a choice, in nats."""
        log_p = self.log_probabilities()
        return -(log_p.exp() * log_p).sum(-1).mean()

    def divergence(self) -> Tensor:
        """Return KL(p(a) || prior), summed over the choices, in nats."""
        log_p = self.log_probabilities()
        return (log_p.exp() * (log_p - self.log_prior)).sum()

    def distribution(self) -> ArchitectureDistribution:
        rows = zip(self.values.items(), self.log_probabilities().detach(), strict=True)
        logits = {label: row[: len(options)] for (label, options), row in rows}
        return ArchitectureDistribution(self.values, logits)

    def relaxed(self, count: int, temperature: float) -> dict[str, Draws]:
        """Take `count` Gumbel-softmax draws of every choice (equation 3 of the paper)."""
        log_p = self.log_probabilities()[:, None].expand(-1, count, -1)
        weights = F.gumbel_softmax(log_p, tau=temperature)
        return {
            label: Draws(range(len(options)), row[:, : len(options)])
            for (label, options), row in zip(self.values.items(), weights, strict=True)
        }

    def discrete(
        self, count: int, only: Container[str] | None = None, logits: Tensor | None = None
    ) -> tuple[dict[str, Draws], Tensor]:
        """Take `count` hard draws of every choice, or `only` of some, by our or other `logits`.

        Returns:
            The draws by label, and the log-probability of each draw, of shape (count,).
        """
        labels, log_p = list(self.values), self.log_probabilities(logits)
        if only is not None:
            log_p = log_p[[row for row, label in enumerate(labels) if label in only]]
            labels = [label for label in labels if label in only]
        chosen = torch.multinomial(log_p.detach().exp(), count, replacement=True)
        one_hot = F.one_hot(chosen, log_p.shape[1]).to(log_p.dtype)
        draws = {}
        for label, row, hard in zip(labels, one_hot, chosen.tolist(), strict=True):
            used = sorted(set(hard))
            draws[label] = Draws(used, row[:, used], hard)
        return draws, log_p.gather(1, chosen).sum(0)

    def effects(self, chosen: Sequence[Sequence[int]], figures: Sequence[float]) -> Tensor:
        """Regress a figure of some architectures on their candidates. The shape is the logits'."""
        taken = F.one_hot(torch.tensor(chosen), self.logits.shape[1]).flatten(1)
        x, y = taken - taken.double().mean(0), torch.tensor(figures).double()
        effects = x.T @ torch.linalg.solve(x @ x.T + _RIDGE * torch.eye(len(x)), y - y.mean())
        return effects.view_as(self.logits).to(self.logits)


def _prior_logits(
    prior: ArchitectureDistribution, values: Mapping[str, Sequence[Any]]
) -> dict[str, Tensor]:
    """Return the prior's logits by label, and refuse a prior whose candidates differ."""
    for label, options in prior.values.items():
        if options != list(values.get(label, ())):
            raise NadsError(
                f"The prior has the candidates {options} for {label!r}, and the model space has "
                f"{list(values.get(label, ())) or 'no such choice'}."
            )
    return {
        label: torch.tensor(list(chances.values())).double().log().clamp_min(_IMPOSSIBLE / 2)
        for label, chances in prior.probabilities.items()
    }


def single(draws: Mapping[str, Draws], m: int) -> dict[str, Draws]:
    """Return the m-th of the sampled architectures, as draws with M = 1."""
    return {
        label: Draws([hard[m]], weights.new_ones(1, 1), [hard[m]])
        if hard
        else Draws(used, weights[m : m + 1])
        for label, (used, weights, hard) in draws.items()
    }


@contextmanager
def using_draws(draws: Mapping[str, Draws], layers: Iterable[MixedChoice]) -> Iterator[None]:
    """Set the layers' draws for the block. If they stayed, their graph would break `deepcopy`."""
    before = [(layer, layer.draws) for layer in layers]
    for layer, _ in before:
        layer.draws = draws[layer.label]
    try:
        yield
    finally:
        for layer, previous in before:
            layer.draws = previous
