"""Writing a stage's TensorBoard events, in numbered groups since TensorBoard sorts by name."""

import io
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, Summary
from tensorboard.plugins.scalar.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary
from torchvision.utils import make_grid

from ..common.files import writing
from ..evaluation.metrics import Scores, labelled
from .architecture import Probabilities, likeliest_cells, probability_map
from .pictures import png

MAIN, SEARCHED, FINAL = "1_main", "2_search", "3_final"
_HISTOGRAMS, _CURVES = "4_scores", "5_precision_and_recall"

_DESCRIPTIONS = {  # by how a chart's name starts
    "waic": "What NADS raises: the draws' mean log-likelihood less its variance. Higher is better.",
    "mean": "The mean log-likelihood of the drawn architectures. Higher is better.",
    "variance": "How much the draws disagree about an item's log-likelihood. DARTS draws none.",
    "entropy": "The mean entropy of a choice. It falls as the search settles on operations.",
    "temperature": "The softmax's temperature. Lower makes a mixture more like one architecture.",
    "bits_per_dim": "Minus the log-likelihood of the items in training. Lower is better.",
    "held_out_bits": "Minus the log-likelihood of the held-out items. Lower is better.",
    "held_out_waic": "The finished ensemble's WAIC on held-out items. Higher is better.",
    "auroc": "How well this score ranks outliers above inliers: 1 is perfect, and 0.5 a guess.",
    "default": "The run's main figure: the AUROC, or without outliers the held-out WAIC.",
    "": "A figure of the finished ensemble; see `views` in metrics.json.",
}


class Board:
    """A synchronous TensorBoard writer. `SummaryWriter`'s thread would hide a full disk."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._write(file_version="brain.Event:2")

    def scalars(self, figures: Mapping[str, float], step: int) -> None:
        for tag, value in figures.items():
            name, chart = tag.rpartition("/")[2], summary.scalar(tag, value)
            description = next(text for k, text in _DESCRIPTIONS.items() if name.startswith(k))
            metadata = create_summary_metadata("", description)
            metadata.data_class = DATA_CLASS_SCALAR  # or TensorBoard's default loader drops it all
            chart.value[0].metadata.CopyFrom(metadata)
            self._write(summary=chart, step=step)

    def probabilities(self, probabilities: Probabilities, step: int) -> None:
        self._figure("operation_probabilities", probability_map(probabilities), step)

    def likeliest(self, probabilities: Probabilities, step: int) -> None:
        rows = (f"- `{k}`: `{max(p, key=p.__getitem__)}`" for k, p in probabilities.items())
        self._write(summary=summary.text("likeliest_architecture", "\n".join(rows)), step=step)
        if (figure := likeliest_cells(probabilities)) is not None:
            self._figure("likeliest_cells", figure, step)

    def images(self, name: str, images: Tensor) -> None:
        self._write(
            summary=summary.image(name, make_grid(images, nrow=8).numpy(), dataformats="CHW")
        )

    def histograms(self, name: str, scores: Scores) -> None:
        for score, values in scores.items():
            # One far outlier would otherwise leave everything else in a single bin.
            central = np.clip(values, *np.quantile(values, [0.01, 0.99]))
            self._write(summary=summary.histogram(f"{_HISTOGRAMS}/{score}/{name}", central, 50))

    def separation(self, inliers: Scores, outliers: Mapping[str, Scores]) -> None:
        """Write score histograms, and a precision-recall curve for each set of outliers."""
        self.histograms("inliers", inliers)
        for number, (path, scores) in enumerate(outliers.items()):
            name = f"outliers {number} {_printable(Path(path).name)}"
            self.histograms(name, scores)
            for score, values in scores.items():
                labels, joined = labelled(inliers[score], values)
                ranks = scipy.stats.rankdata(joined) / len(joined)  # it takes scores in [0, 1]
                self._write(summary=summary.pr_curve(f"{_CURVES}/{score}/{name}", labels, ranks))

    def hparams(self, settings: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        plain = {k: v if isinstance(v, int | float) else _printable(v) for k, v in settings.items()}
        tagged = {f"{FINAL}/{name}": value for name, value in metrics.items()}
        for part in summary.hparams(plain, tagged):
            self._write(summary=part)
        self.scalars(tagged, 0)

    def _figure(self, tag: str, figure: Figure, step: int = 0) -> None:
        content = png(figure)
        width, height = Image.open(io.BytesIO(content)).size
        image = Summary.Image(
            height=height, width=width, colorspace=4, encoded_image_string=content
        )
        self._write(summary=Summary(value=[Summary.Value(tag=tag, image=image)]), step=step)

    def _write(self, **fields: Any) -> None:
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _printable(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
