"""anomalib's PatchCore on the folders that defect_data.py writes; prints one JSON object.

    python benchmarks/patchcore.py FOLDER [--backbone NAME] [--size 256] [--coreset 0.1]

Run it in an environment that has anomalib; it imports nothing of this project. The defaults are
anomalib's. `peak_on_defect` is the share of defective images whose heat map peaks on the mask,
dilated by 4 pixels.
"""

import argparse
import json
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from anomalib.models import Patchcore
from PIL import Image
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional

BATCH = 8
TOLERANCE = 4


def read(folder: Path) -> Tensor:
    """The folder's images in the order of their names, `(n, 3, H, W)` from 0 to 1."""
    images = [np.asarray(Image.open(path).convert("RGB")) for path in sorted(folder.glob("*.png"))]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def peak_is_on(heat: np.ndarray, mask: np.ndarray) -> bool:
    return bool(ndimage.distance_transform_edt(~mask).flat[heat.argmax()] <= TOLERANCE)


@torch.no_grad()
def measure(folder: Path, backbone: str, size: int, coreset: float) -> dict[str, float]:
    patchcore = Patchcore(backbone=backbone, coreset_sampling_ratio=coreset)
    prepare = Patchcore.configure_pre_processor((size, size)).transform
    model = patchcore.model.train()  # in this mode it collects patches; its backbone stays frozen
    for batch in read(folder / "train").split(BATCH):
        model(prepare(batch))
    patchcore.fit()

    model.eval()
    good, defect = read(folder / "good"), read(folder / "defect")
    outputs = [model(prepare(batch)) for batch in torch.cat([good, defect]).split(BATCH)]
    scores = torch.cat([output.pred_score for output in outputs])
    heat = torch.cat([output.anomaly_map for output in outputs])[len(good) :]
    heat = functional.interpolate(heat, defect.shape[2:], mode="bilinear", antialias=True)
    masks = read(folder / "masks") > 0.5
    hits = list(map(peak_is_on, heat[:, 0].numpy(), masks[:, 0].numpy()))
    return {
        "auroc": float(roc_auc_score([0] * len(good) + [1] * len(defect), scores)),
        "peak_on_defect": float(np.mean(hits)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure PatchCore on textures with defects.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backbone", default="wide_resnet50_2")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--coreset", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    settings = {name: getattr(options, name) for name in ("backbone", "size", "coreset")}
    if not (folders := sorted(masks.parent for masks in options.folder.glob("*/masks"))):
        parser.error(f"{options.folder} holds no textures; write them with defect_data.py")

    torch.manual_seed(options.seed)
    np.random.seed(options.seed)  # noqa: NPY002 (anomalib's random projection draws from it)
    textures = {folder.name: measure(folder, **settings) for folder in folders}
    mean = {
        metric: float(np.mean([texture[metric] for texture in textures.values()]))
        for metric in ("auroc", "peak_on_defect")
    }
    setup = {"anomalib": version("anomalib"), **settings, "seed": options.seed}
    result = {
        **setup,
        "textures": textures,
        "mean": mean,
        "cpu_seconds": round(time.process_time()),
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
