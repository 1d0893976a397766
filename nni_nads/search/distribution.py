"""p(a): one independent categorical distribution for each choice of a model space."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

Architecture = dict[str, Any]  # label -> chosen value, as NNI's `freeze` takes it


class ArchitectureDistribution:
    """A distribution over architectures, with the vocabulary of `torch.distributions`.

    `values` lists each label's candidates, and `logits` holds their unnormalised log-probabilities
    (uniform if left out). The candidates of an `InputChoice` are its allowed lists of inputs.
    """

    def __init__(
        self, values: Mapping[str, Sequence[Any]], logits: Mapping[str, Any] | None = None
    ) -> None:
        self.values = {label: list(options) for label, options in values.items()}
        logits = logits or {label: [0.0] * len(options) for label, options in values.items()}
        self._choices = {
            label: Categorical(logits=torch.as_tensor(logits[label], dtype=torch.float64).cpu())
            for label in values
        }

    @property
    def probabilities(self) -> dict[str, dict[Any, float]]:
        """label -> candidate -> probability. A list of inputs is keyed as a tuple."""
        return {
            label: {
                _as_key(value): probability
                for value, probability in zip(
                    self.values[label], choice.probs.tolist(), strict=True
                )
            }
            for label, choice in self._choices.items()
        }

    @property
    def mode(self) -> Architecture:
        """The likeliest architecture."""
        return {label: self.values[label][int(c.mode)] for label, c in self._choices.items()}

    def ranked(
        self, used_by: Callable[[Architecture], Iterable[str]] = list
    ) -> Iterator[Architecture]:
        """All architectures, the likeliest first.

        `used_by` names the labels that have an effect in an architecture. Of those that differ
        only in other labels, such as a block beyond the chosen depth, the likeliest stands for all.
        """
        ordered = {
            label: sorted(
                zip(c.logits.tolist(), self.values[label], strict=True), key=lambda pair: -pair[0]
            )
            for label, c in self._choices.items()
        }
        queue, seen = [(0.0, (0,) * len(ordered))], set()
        while queue:
            cost, state = heapq.heappop(queue)
            ranks = dict(zip(ordered, state, strict=True))
            architecture = {label: ordered[label][rank][1] for label, rank in ranks.items()}
            used = frozenset((label, ranks[label]) for label in used_by(architecture))
            if used in seen:
                continue
            seen.add(used)
            yield architecture
            for label, rank in used:
                if rank + 1 < len(ordered[label]):
                    loss = ordered[label][rank][0] - ordered[label][rank + 1][0]
                    heapq.heappush(
                        queue, (cost + loss, tuple((ranks | {label: rank + 1}).values()))
                    )

    def sample(self, generator: torch.Generator | None = None) -> Architecture:
        return {
            label: self.values[label][int(torch.multinomial(choice.probs, 1, generator=generator))]
            for label, choice in self._choices.items()
        }

    def log_prob(self, architecture: Mapping[str, Any]) -> Tensor:
        terms = (
            choice.logits[self.values[label].index(architecture[label])]
            for label, choice in self._choices.items()
        )
        return sum(terms, torch.zeros((), dtype=torch.float64))

    def entropy(self) -> Tensor:
        """Of the whole architecture, in nats."""
        terms = (choice.entropy() for choice in self._choices.values())
        return sum(terms, torch.zeros((), dtype=torch.float64))

    def to_json(self) -> dict[str, Any]:
        return {
            label: {"values": self.values[label], "probabilities": choice.probs.tolist()}
            for label, choice in self._choices.items()
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ArchitectureDistribution":
        return cls(
            {label: choice["values"] for label, choice in stored.items()},
            {
                label: torch.tensor(choice["probabilities"], dtype=torch.float64).log()
                for label, choice in stored.items()
            },
        )

    def __repr__(self) -> str:
        return f"ArchitectureDistribution(choices={len(self.values)}, entropy={self.entropy():.2f})"


def _as_key(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_as_key, value))
    return value if isinstance(value, Hashable) else repr(value)
