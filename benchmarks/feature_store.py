"""A memo of backbone features on disk, so that benchmarks compute each image's only once.

To fill it ahead of time with the first 200 images of each class of a folder:

    python benchmarks/feature_store.py STORE FOLDER --per-class 200 --bfloat16
"""

import argparse
import hashlib
import uuid
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nni_nads.data.backbone import Backbone
from nni_nads.data.reader import open_data

BATCH = 4


class StoredBackbone(Backbone):
    """A `Backbone` that looks an image up in the folder `store` before it computes.

    The key is the weights' digest and the image's pixels. Precision is no part of it: an entry
    keeps the precision of whoever wrote it. Maps are rounded to float16, on a miss too.
    """

    def __init__(
        self,
        name: str,
        store: Path | str,
        *,
        bfloat16: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(name, bfloat16=bfloat16, device=device)
        self.folder = Path(store) / self.digest[:16]
        self.folder.mkdir(parents=True, exist_ok=True)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        paths = [self._path(image) for image in images]
        if misses := [i for i, path in enumerate(paths) if not path.exists()]:
            for i, vector, feature_map in zip(
                misses, *super().forward(images[misses]), strict=True
            ):
                # A draft of its own, since another process may be writing the same entry.
                draft = self.folder / f".draft-{uuid.uuid4().hex}"
                save_file({"vector": vector.clone(), "map": feature_map.half()}, draft)
                draft.replace(paths[i])
        entries = [load_file(path) for path in paths]
        vectors = torch.stack([entry["vector"] for entry in entries])
        maps = torch.stack([entry["map"] for entry in entries])
        return vectors.to(self.mean.device), maps.to(self.mean.device).float()

    def _path(self, image: Tensor) -> Path:
        key = hashlib.sha256(str(tuple(image.shape)).encode() + image.cpu().numpy().tobytes())
        return self.folder / f"{key.hexdigest()[:32]}.safetensors"


def main() -> None:
    parser = argparse.ArgumentParser(description="Fill a feature store ahead of a benchmark.")
    parser.add_argument("store", type=Path)
    parser.add_argument("data")
    parser.add_argument("--per-class", type=int, help="only the first so many of each class")
    parser.add_argument("--features", default="dinov2-small")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--bfloat16", action="store_true")
    options = parser.parse_args()

    backbone = StoredBackbone(options.features, options.store, bfloat16=options.bfloat16)
    source = open_data(options.data)
    labels = np.zeros(len(source), int) if source.labels is None else source.labels
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)[: options.per_class]
        for start in range(0, len(indices), BATCH):
            batch = source.read(indices[start : start + BATCH], (3, options.size, options.size))
            backbone(batch.values)
        print(f"class {label}: {len(indices)} images stored", flush=True)


if __name__ == "__main__":
    main()
