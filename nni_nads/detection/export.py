"""A detector as a `torch.export` program, which torch alone can serve."""

import copy
import io
from pathlib import Path

import torch
from torch import Tensor, nn

from ..files import write_bytes
from .conformal import tensor_p_values
from .fitted import FittedDetector
from .readers import reader_for


class Served(nn.Module):
    calibration: Tensor

    def __init__(self, detector: FittedDetector, score: str) -> None:
        super().__init__()
        self.score = score
        # The serving machine is unknown, so it gets float32 on the CPU.
        exact = detector.spec.input.model_copy(update={"precision": "float32"})
        self.reader = reader_for(exact, detector.spec.inspection)
        self.scorer = copy.deepcopy(detector.scorer)
        for ensemble in self.scorer.ensembles.values():
            ensemble.rounded = False
        ascending = torch.from_numpy(detector.calibration(score)).sort().values
        self.register_buffer("calibration", ascending)

    def forward(self, items: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scorer(self.reader(items)).scores[self.score]
        return scores, tensor_p_values(scores, self.calibration)


def export(detector: FittedDetector, path: Path, score: str = "default") -> None:
    """The program maps a batch of items, at the detector's shape, to scores and p-values."""
    shape = detector.reader.shape
    example = torch.zeros(2, *shape, dtype=torch.uint8 if len(shape) == 3 else torch.float32)
    free = (0, 2, 3) if detector.spec.inspection else (0,)  # an inspection resizes by itself
    any_batch = [dict.fromkeys(free, torch.export.Dim.DYNAMIC)]
    program = torch.export.export(
        Served(detector, score).cpu(), (example,), dynamic_shapes=any_batch
    )
    content = io.BytesIO()
    torch.export.save(program, content)
    write_bytes(path, content.getvalue())
