"""Write crops of real textures, some with a small defect that brightness cannot give away.

    python benchmarks/defect_data.py FOLDER [--seed 0]

For each of scikit-image's brick, grass and gravel this writes FOLDER/<texture>/{train, good,
defect, masks}. A mask has the name of its defective image, which ends in the kind of defect.
"""

import argparse
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage
from skimage import data

from nni_nads.files import write_bytes

TEXTURES = ("brick", "grass", "gravel")
SIDE = 128
TRAIN_ROWS = 320  # of 512; test crops come from the rows below
COUNTS = {"train": 300, "good": 60, "defect": 60}
AREA = (0.01, 0.06)
MIN_CHANGE = 4  # mean grey levels; blurring the flat face of a brick would make no defect

Y, X = np.mgrid[:SIDE, :SIDE]


def crop(region: np.ndarray, rng: Generator) -> np.ndarray:
    top, left = (rng.integers(length - SIDE + 1) for length in region.shape)
    return region[top : top + SIDE, left : left + SIDE].astype(float)


def ellipse(rng: Generator, elongation: float) -> np.ndarray:
    """A mask wholly inside the crop, whose area is drawn from `AREA`."""
    while True:
        radius = np.sqrt(rng.uniform(*AREA) * SIDE**2 / np.pi)
        angle, (y, x) = rng.uniform(0, np.pi), rng.uniform(0, SIDE, 2)
        along = (X - x) * np.cos(angle) + (Y - y) * np.sin(angle)
        across = (Y - y) * np.cos(angle) - (X - x) * np.sin(angle)
        mask = along**2 / elongation + across**2 * elongation <= radius**2
        if mask[1:-1, 1:-1].sum() == mask.sum() and AREA[0] <= mask.mean() <= AREA[1]:
            return mask


# Each takes the crop, a crop of another texture and a generator; it gives a mask and its filling.
Defect = Callable[[np.ndarray, np.ndarray, Generator], tuple[np.ndarray, np.ndarray]]


def foreign(image: np.ndarray, other: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    return ellipse(rng, rng.uniform(1, 2)), other


def blurred(image: np.ndarray, other: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    return ellipse(rng, rng.uniform(1, 2)), ndimage.gaussian_filter(image, rng.uniform(2, 4))


def scratch(image: np.ndarray, other: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """A long groove with a lit side and a shaded one."""
    mask = ellipse(rng, rng.uniform(10, 16))
    points = np.argwhere(mask)
    across = np.linalg.eigh(np.cov(points.T))[1][:, 0]
    offset = np.stack([Y, X], -1) @ across - points.mean(0) @ across
    return mask, 1.5 * image.std() * np.tanh(offset)


def rotated(image: np.ndarray, other: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    turned = ndimage.rotate(image, rng.uniform(30, 60), reshape=False, mode="reflect")
    return ellipse(rng, rng.uniform(1, 2)), turned


DEFECTS: tuple[Defect, ...] = (foreign, blurred, scratch, rotated)


def damage(
    image: np.ndarray, other: np.ndarray, defect: Defect, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The image with a defect of the same mean brightness as what it covers, and its mask."""
    while True:
        mask, filling = defect(image, other, rng)
        covered, patch = image[mask], filling[mask]
        patch = np.rint(patch - patch.mean() + covered.mean()).clip(0, 255)
        change = patch - covered
        if abs(change.mean()) <= 0.5 and np.abs(change).mean() >= MIN_CHANGE:
            damaged = image.copy()
            damaged[mask] = patch
            return damaged, mask


def save(path: Path, pixels: np.ndarray) -> None:
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG")
    write_bytes(path, png.getvalue())


def write_defect_data(folder: Path, seed: int) -> None:
    photos = {name: getattr(data, name)() for name in TEXTURES}
    for number, (name, photo) in enumerate(photos.items()):
        rng = np.random.default_rng([seed, number])
        others = [photos[other] for other in TEXTURES if other != name]
        for part, region in (("train", photo[:TRAIN_ROWS]), ("good", photo[TRAIN_ROWS:])):
            for i in range(COUNTS[part]):
                save(folder / name / part / f"{i:03}.png", crop(region, rng))
        for i in range(COUNTS["defect"]):
            defect, other = DEFECTS[i % len(DEFECTS)], others[rng.integers(len(others))]
            image, mask = damage(crop(photo[TRAIN_ROWS:], rng), crop(other, rng), defect, rng)
            save(folder / name / "defect" / f"{i:03}-{defect.__name__}.png", image)
            save(folder / name / "masks" / f"{i:03}-{defect.__name__}.png", 255 * mask)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write textures with small defects.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    write_defect_data(options.folder, options.seed)
