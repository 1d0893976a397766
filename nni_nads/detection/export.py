"""A detector as a `torch.export` program, which torch alone can serve."""

import io
import logging
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.masks import region_at
from ..errors import NadsError
from ..files import write_bytes
from .conformal import tensor_p_values
from .fitted import FittedDetector

log = logging.getLogger(__name__)


class Served(nn.Module):
    calibration: Tensor

    def __init__(self, detector: FittedDetector, score: str) -> None:
        super().__init__()
        if detector.spec.input.precision != "float32" and not detector.spec.float32_calibration:
            log.warning(
                "This detector was calibrated in bfloat16 alone, and an export computes in "
                "float32. For exact p-values, run `nads calibrate` first."
            )
        detector = detector.in_float32()  # the serving machine is unknown
        self.score, self.reader, self.scorer = score, detector.reader, detector.scorer
        ascending = torch.from_numpy(detector.calibration(score)).sort().values
        self.register_buffer("calibration", ascending)
        reading = detector.spec.input.reading
        self.levels = reading.levels
        self.offsets = (
            torch.tensor(reading.offsets, dtype=torch.float64) if reading.offsets else None
        )
        self.region = torch.tensor(region_at(reading.region)) if reading.region else None

    def forward(self, items: Tensor) -> tuple[Tensor, Tensor]:
        if self.offsets is not None:
            items = (items - self.offsets).float()
        if self.levels is not None:
            scaled = (items - self.levels.low) * (255 / (self.levels.high - self.levels.low))
            items = scaled.clamp(0, 255).round().to(torch.uint8)
        if self.region is not None:
            inside = F.interpolate(
                self.region[None, None].float(), items.shape[2:], mode="nearest-exact"
            )
            items = items * inside.to(torch.uint8)
        scores = self.scorer(self.reader(items)).scores[self.score]
        return scores, tensor_p_values(scores, self.calibration)


def export(detector: FittedDetector, path: Path, score: str = "default") -> None:
    """The program maps a batch of items, at the detector's shape, to scores and p-values."""
    if torch.__version__ < "2.7":  # compared as versions; 2.6 cannot save a batch of any size
        raise NadsError(f"Exporting needs a newer torch than {torch.__version__}. Upgrade it.")
    shape = detector.reader.shape
    is_bytes = len(shape) == 3 and detector.spec.input.reading.levels is None
    example = torch.zeros(2, *shape, dtype=torch.uint8 if is_bytes else torch.float32)
    free = (0, 2, 3) if detector.spec.inspection else (0,)  # an inspection resizes by itself
    any_batch = [dict.fromkeys(free, torch.export.Dim.DYNAMIC)]
    program = torch.export.export(
        Served(detector, score).cpu(), (example,), dynamic_shapes=any_batch, strict=False
    )
    content = io.BytesIO()
    torch.export.save(program, content)
    write_bytes(path, content.getvalue())
