"""A stage's TensorBoard events."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.utils import make_grid

from ..evaluation.metrics import Scores, labelled
from .architecture import Probabilities, choice_bars, likeliest_cells, probability_map


class Board(AbstractContextManager["Board"]):
    def __init__(self, folder: Path) -> None:
        self.writer = SummaryWriter(str(folder))

    def scalars(self, figures: Mapping[str, float], step: int) -> None:
        for name, value in figures.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def probabilities(self, probabilities: Probabilities, step: int) -> None:
        self.writer.add_figure(
            "operation_probabilities", probability_map(probabilities), step, close=False
        )

    def cells(self, probabilities: Probabilities, step: int) -> None:
        if (figure := likeliest_cells(probabilities)) is not None:
            self.writer.add_figure("likeliest_cells", figure, step, close=False)

    def choices(self, probabilities: Probabilities, members: Sequence[str]) -> None:
        self.writer.add_figure("choices", choice_bars(probabilities), close=False)
        self.writer.add_text("members", "\n".join(f"- {member}" for member in members))

    def images(self, name: str, images: Tensor) -> None:
        self.writer.add_image(name, make_grid(images, nrow=8))

    def histograms(self, name: str, scores: Scores) -> None:
        for score, values in scores.items():
            # One far outlier would otherwise leave everything else in a single bin.
            central = np.clip(values, *np.quantile(values, [0.01, 0.99]))
            self.writer.add_histogram(f"{score}/{name}", central, bins=50)

    def separation(self, inliers: Scores, outliers: Mapping[str, Scores]) -> None:
        self.histograms("inliers", inliers)
        for number, (path, scores) in enumerate(outliers.items()):
            name = f"outliers {number} {Path(path).name}"
            self.histograms(name, scores)
            for score, values in scores.items():
                labels, joined = labelled(inliers[score], values)
                ranks = scipy.stats.rankdata(joined) / len(joined)  # it takes scores in [0, 1]
                self.writer.add_pr_curve(f"{score}_pr/{name}", labels, ranks)

    def hparams(self, settings: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        plain = {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
        self.writer.add_hparams(plain, dict(metrics), run_name=".")

    def close(self) -> None:
        self.writer.close()

    def __exit__(self, *_: Any) -> None:
        self.close()
