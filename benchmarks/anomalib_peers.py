"""anomalib's PatchCore, AnomalyDINO or FastFlow on a set in the MVTec layout. Prints JSON.

    python benchmarks/anomalib_peers.py ROOT WORK --model patchcore [--half report] [--normal 120]

Run it in an environment that has anomalib and OpenVINO. The models' settings are anomalib's
defaults. They see `--normal` good photos, the same as in benchmarks/inspection.py. The model is
left in WORK as ONNX, for benchmarks/serving.py, and is judged as OpenVINO runs that.
"""

import argparse
import json
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from anomalib.models import AnomalyDINO, Fastflow, Patchcore
from anomalib.models.components.sampling import KCenterGreedy
from halves import (
    DEVELOPMENT,
    HALVES,
    good_photos,
    halves,
    pixel_auroc,
    ranking,
)
from PIL import Image
from torch import Tensor, nn

BATCH = 8


def update_distances(self: KCenterGreedy, cluster_center: Tensor) -> None:
    """anomalib's distances, by one product: its own way takes hours on a CPU."""
    if self.min_distances is None:
        self.squares = self.features.square().sum(1)
        self.min_distances = torch.full((len(self.features), 1), torch.inf)
    products = torch.addmv(self.squares, self.features, self.features[cluster_center], alpha=-2)
    distances = (products + self.squares[cluster_center]).clamp_min(0).sqrt()
    self.min_distances = torch.minimum(self.min_distances, distances[:, None])


def fit_bank(module: Patchcore | AnomalyDINO, images: Tensor, epochs: int) -> None:
    KCenterGreedy.update_distances = update_distances
    for batch in images.split(BATCH):
        module.model.train()(batch)  # in this mode it collects patches
    module.fit()


def fit_fastflow(module: Fastflow, images: Tensor, epochs: int) -> None:
    optimizer = module.configure_optimizers()
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            module.loss(*module.model.train()(images[rows])).backward()
            optimizer.step()


MODELS = {
    "patchcore": (Patchcore, fit_bank),
    "anomaly-dino": (AnomalyDINO, fit_bank),
    "fastflow": (Fastflow, fit_fastflow),
}


class ScoreAndHeat(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        found = self.model(images)
        return found.pred_score, found.anomaly_map


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--half", choices=HALVES, default=DEVELOPMENT)
    parser.add_argument("--model", choices=MODELS, default="patchcore")
    parser.add_argument("--normal", type=int, default=120)
    parser.add_argument("--epochs", type=int, default=10, help="of FastFlow")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    np.random.seed(options.seed)  # noqa: NPY002 (anomalib's random projection draws from it)
    kind, fit = MODELS[options.model]
    module = kind()

    def read(path: Path) -> Tensor:
        pixels = torch.tensor(np.asarray(Image.open(path).convert("RGB"))).permute(2, 0, 1)
        return module.pre_processor.transform(pixels[None] / 255)

    images = torch.cat([read(x) for x in good_photos(options.root, options.normal, options.seed)])
    fit(module, images, options.epochs)

    path = options.work / f"{options.root.name}-{options.model}.onnx"
    torch.onnx.export(ScoreAndHeat(module.model).eval(), (images[:1],), path, dynamo=False)
    sys.modules["openvino.tools.ovc"] = None  # importing it calls its makers
    import openvino

    served, (tested, _) = openvino.compile_model(path, "CPU"), halves(options.root, options.half)
    scores, heat = zip(*(served(read(photo).numpy()).to_tuple() for photo in tested), strict=True)
    figures = ranking(tested, np.ravel(scores))
    if (options.root / "ground_truth").exists():
        maps = [torch.tensor(x[0, 0]) for x in heat]
        figures["pixel_auroc"] = pixel_auroc(options.root, tested, maps)
    row = {"run": path.stem, "half": options.half, "anomalib": version("anomalib")}
    print(json.dumps(row | {name: round(value, 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
