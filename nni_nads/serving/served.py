"""A detector as one torch module from raw items to verdicts: what both exports are made of."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.masks import region_at
from ..detection.conformal import tensor_p_values
from ..detection.fitted import FittedDetector
from ..detection.inspector import on_grid

log = logging.getLogger(__name__)

LUMA = (19595 / 2**16, 38470 / 2**16, 7471 / 2**16)  # Pillow's; the sums are exact


class Served(nn.Module):
    calibration: Tensor

    def __init__(self, detector: FittedDetector, score: str, with_heat: bool = False) -> None:
        super().__init__()
        precision = detector.spec.input.precision
        if precision != "float32" and not detector.spec.float32_calibration:
            log.warning(
                f"This detector was calibrated in {precision} alone, and an export computes in "
                "float32. For exact p-values, run `nads calibrate` first."
            )
        detector = detector.in_float32()  # the serving machine is unknown
        self.score, self.with_heat = score, with_heat
        self.reader, self.scorer = detector.reader.cpu(), detector.scorer.cpu()
        ascending = torch.from_numpy(detector.calibration(score)).sort().values
        self.register_buffer("calibration", ascending)
        reading = detector.spec.input.reading
        self.levels, self.grey = reading.levels, reading.grey
        self.offsets = (
            torch.tensor(reading.offsets, dtype=torch.float64) if reading.offsets else None
        )
        self.region = torch.tensor(region_at(reading.region)) if reading.region else None

    def example(self) -> Tensor:
        """A batch of the shape and the type that it takes."""
        shape = self.reader.shape
        dtype = torch.uint8 if len(shape) == 3 and self.levels is None else torch.float32
        return torch.zeros(2, *shape, dtype=dtype)

    def as_read(self, values: Tensor) -> Tensor:
        if self.offsets is not None:
            return (values - self.offsets).float()
        if self.levels is None:
            return values
        scaled = (values - self.levels.low) * (255 / (self.levels.high - self.levels.low))
        return scaled.clamp(0, 255).round().to(torch.uint8)

    def forward(self, items: Tensor) -> tuple[Tensor, ...]:
        items, inside = self.as_read(items), items.new_ones(items.shape[2:], dtype=torch.bool)
        if self.grey and items.shape[1] == 3:
            luma = (items * torch.tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
            items = (luma + 0.5).to(torch.uint8).expand_as(items)
        if self.region is not None:
            region = self.region[None, None].float()
            inside = F.interpolate(region, items.shape[2:], mode="nearest-exact")[0, 0] > 0
            items = items * inside
        found = self.scorer(self.reader(items))
        scores = found.scores[self.score]
        heat = [heat_on(found.heat, inside)] if self.with_heat else []
        return scores, tensor_p_values(scores, self.calibration), *heat


def heat_on(heat: Tensor, inside: Tensor) -> Tensor:
    """At the size of `inside`, and at its lowest where that is false."""
    heat = on_grid(heat.float(), (inside.shape[0], inside.shape[1]))
    return torch.where(inside, heat, heat.amin((1, 2), keepdim=True))
