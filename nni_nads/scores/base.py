"""The base class of scores, and the `Evidence` that a score is computed from."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..common.parts import Part
from ..flow.base import Form
from ..settings import Settings, Unit
from ..waic import nats_per

State = Mapping[str, Tensor]


class Evidence(NamedTuple):
    """The outputs of one ensemble's members on a batch, from which every score is computed.

    Attributes:
        log_likelihoods: Shape (batch, members). For flows they are exact, in nats. For densities of
            patches they are means over the positions, in standard deviations of normal patches.
        statistics: Shape (batch, members, 2, levels). For flows, each level's log-determinant and
            the log of its latents' squared norm. Otherwise, the mean and the maximum of each
            member's anomaly map.
        anomaly_map: Shape (batch, height, width). Each position's negative log-density, averaged
            over the members.
        peak: Shape (batch,). The highest anomaly in each item.
        weights: Shape (members,). The members' weights, which sum to one.
        dimensions: The number of values in one example.
        latents: Shape (batch, members, k), for flows on pixels and else None. The variance of each
            latent channel, and the first level's correlations.
        textures: For flows on pixels, a tensor of shape (batch, members, k) for each of the first
            two levels: the contrast and the roughness of each channel that the level takes in.
        structure: Shape (batch, members, k), for flows on pixels and else None. The contrast of
            the first level's input on coarse grids, and how uneven its roughness is.
        activity: Shape (batch, k), for flows on pixels and else None. How strongly each learned
            feature of the first member responds. k is 0 if it has none.

    Example:
        >>> import torch
        >>> evidence = Evidence(
        ...     log_likelihoods=torch.tensor([[-1.0, -3.0]]),
        ...     statistics=torch.zeros(1, 2, 2, 1),
        ...     anomaly_map=torch.zeros(1, 4, 4),
        ...     peak=torch.zeros(1),
        ...     weights=torch.tensor([0.5, 0.5]),
        ...     dimensions=16,
        ... )
        >>> evidence.log_likelihoods @ evidence.weights
        tensor([-2.])
    """

    log_likelihoods: Tensor
    statistics: Tensor
    anomaly_map: Tensor
    peak: Tensor
    weights: Tensor
    dimensions: int
    latents: Tensor | None = None
    textures: Sequence[Tensor] = ()
    structure: Tensor | None = None
    activity: Tensor | None = None

    def in_unit(self, unit: Unit) -> Tensor:
        """Return the log-likelihoods converted to `unit`, of shape (members, batch)."""
        return self.log_likelihoods.T / nats_per(unit, self.dimensions)

    @classmethod
    def join(cls, batches: Sequence["Evidence"]) -> "Evidence":
        def joined(name: str, values: Any) -> Any:
            if name == "textures":
                return list(map(torch.cat, zip(*values, strict=True)))
            is_shared = name in ("weights", "dimensions") or values[0] is None
            return values[0] if is_shared else torch.cat(values)

        return cls._make(map(joined, cls._fields, zip(*batches, strict=True)))


class Score(Part):
    """The base class of outlier scores. A subclass defines `forward`, and `fit` if it learns.

    Declare parameters as pydantic fields. A detector stores them, and the tensors that `fit`
    returns. docs/extending.md shows how to install a score.

    Example:
        >>> import torch
        >>> class TwoSided(Score):
        ...     def fit(self, normal):
        ...         return {"centre": normal.log_likelihoods.mean()}
        ...
        ...     def forward(self, evidence, state):
        ...         return (evidence.log_likelihoods.mean(1) - state["centre"]).abs()
        >>> log_likelihoods = torch.tensor([[-1.0], [-2.0], [-6.0]])  # three items, one member
        >>> evidence = Evidence(log_likelihoods, None, None, None, torch.ones(1), dimensions=1)
    """

    takes: ClassVar[tuple[Form, ...]] = ("image", "map", "vector", "photo")

    @classmethod
    def plan(cls, settings: Settings) -> Self:
        """Build the score with the parameters that a run's settings give it."""
        return cls()

    def fit(self, normal: Evidence) -> State:
        """Learn what the score needs from normal items. The base class learns nothing.

        Args:
            normal: The ensemble's outputs on normal items that it was not trained on.

        Returns:
            Tensors by name, which are stored and passed to `forward` as its `state`.

        Example:
            >>> TwoSided().fit(evidence)
            {'centre': tensor(-3.)}
        """
        return {}

    def forward(self, evidence: Evidence, state: State) -> Tensor:
        """Compute the score of each item.

        Args:
            evidence: The ensemble's outputs on a batch.
            state: The tensors that `fit` returned.

        Returns:
            Scores of shape (batch,). Higher is more unusual.

        Example:
            >>> TwoSided().forward(evidence, {"centre": torch.tensor(-3.0)})
            tensor([2., 1., 3.])
        """
        raise NotImplementedError

    def scale(self, normal: Evidence, state: State) -> Tensor:
        """Return the score's centre and spread on normal items, to standardise it before sums."""
        return centre_and_spread(self.forward(normal, state).double())


class InUnit(Score):
    """The base of scores that read the log-likelihoods in the setting `score_unit`."""

    unit: Unit = "nats"

    @classmethod
    def plan(cls, settings: Settings) -> Self:
        return cls(unit=settings.score_unit)


def centre_and_spread(values: Tensor) -> Tensor:
    """Return the median and a standard deviation from quantiles, which outliers cannot inflate."""
    low, median, high = values.quantile(values.new_tensor([0.16, 0.5, 0.84]))
    return torch.stack([median, ((high - low) / 2).clamp_min(1e-4 * (1 + median.abs()))])
