"""A detector's ensemble of trained flows: from their latents to the evidence that scores use."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import Tensor
from torch.utils._pytree import tree_map

from ..common.box_mean import box_mean
from ..common.tensors import bounded, under
from ..extractors import Extractor
from ..flow import Flow
from ..flow.quantisation import dequantise
from ..flow.spaces import FlowSpec
from ..scores import Evidence, StoredScore
from ..scores.ensemble import ScoredEnsemble
from ..scores.statistics import activity, latent_statistics, structure, textures


class FlowEnsembleSpec(BaseModel):
    """What a stored detector needs, beside the weights, to rebuild an ensemble of flows."""

    kind: Literal["flows"] = "flows"
    members: list[FlowSpec] = Field(min_length=1)
    weights: list[float]
    distribution: dict[str, Any]  # p(a), which the members were drawn from
    # The share of a position's anomaly that is the mean of the 3x3 around it. A defect spans
    # neighbouring positions, and noise does not.
    smoothing: float = 0.5
    scores: dict[str, StoredScore]


class FlowEnsemble(ScoredEnsemble):
    """Flows over the features of one extractor, whose log-likelihoods are exact and in nats."""

    members: Sequence[Flow]
    noise: Tensor
    is_bfloat16 = False  # whether the coupling networks compute in it

    def __init__(self, spec: FlowEnsembleSpec, flows: Sequence[Flow], extractor: Extractor) -> None:
        super().__init__(flows, spec.weights)
        self.spec, self.shape, self.bits = spec, extractor.shape, extractor.bit_depth
        self.dimensions = math.prod(self.shape)
        if self.bits:  # one noise for all: a score must not depend on the batch, order or call
            generator = torch.Generator().manual_seed(0)
            self.register_buffer("noise", torch.rand(self.shape, generator=generator))

    @classmethod
    def restore(
        cls, spec: FlowEnsembleSpec, extractor: Extractor, state: Mapping[str, Tensor]
    ) -> Self:
        """Build the ensemble that had this `state_dict`."""
        flows = [
            member.restore(extractor.shape, under(f"members.{k}.", state))
            for k, member in enumerate(spec.members)
        ]
        self = cls(spec, flows, extractor)
        self.restore_scores(spec.scores, state)
        return self

    def forward(self, grid: Tensor) -> Evidence:
        """Run every flow on features of shape (batch, channels, height, width)."""
        x = grid.flatten(1) if len(self.shape) == 1 else grid
        x = dequantise(x, self.noise, self.bits) if self.bits else x.float()
        passes = [self._through(flow, x) for flow in self.members]
        # Members need not have the same features, so those are not stacked.
        first_activity, *_ = (each.pop("activity", None) for each in passes)
        found: Any = tree_map(lambda *of_each: torch.stack(of_each, dim=1), *passes)
        anomaly_map = found.pop("anomaly_map").mean(1)
        return Evidence(
            anomaly_map=anomaly_map,
            peak=anomaly_map.amax((1, 2)),
            weights=self.weights,
            dimensions=self.dimensions,
            activity=first_activity,
            **found,
        )

    def _through(self, flow: Flow, x: Tensor) -> dict[str, Any]:
        """Return one flow's share of the `Evidence`, by the names of its fields."""
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.is_bfloat16):
            latents = flow.encode(x)
        densities = [latent.log_density() for latent in latents]
        total = torch.stack([d.sum((1, 2), dtype=torch.float64) for d in densities]).sum(0)
        log_dets = torch.stack([latent.log_det.sum((1, 2)) for latent in latents], dim=1)
        norms = torch.stack([latent.z.square().sum((1, 2, 3)) for latent in latents], dim=1)
        statistics = torch.stack([log_dets, norms.log()], dim=1).double()
        maps = [d for d, latent in zip(densities, latents, strict=True) if latent.covers_image]
        found = {
            "log_likelihoods": -bounded(-total),
            "statistics": bounded(statistics),
            "anomaly_map": bounded(-self._summed(maps or densities)),
        }
        if not self.bits:
            return found
        of_pixels = {
            "latents": latent_statistics(latents),
            "textures": textures(latents),
            "structure": structure(latents),
            "activity": activity(latents),
        }
        return found | tree_map(lambda each: bounded(each).double(), of_pixels)

    def _summed(self, maps: Sequence[Tensor]) -> Tensor:
        """Add the levels' maps, sharing each coarse position among the fine ones that it covers."""
        size, smoothing = maps[0].shape[1:], self.spec.smoothing
        spread = [
            F.interpolate(x[:, None], size, mode="bilinear") * (x.shape[1:].numel() / size.numel())
            for x in maps
        ]
        total = torch.stack(spread).sum(0)
        return ((1 - smoothing) * total + smoothing * box_mean(total))[:, 0]
