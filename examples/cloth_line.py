"""Write made photos of cloth, as a week at a production line would bring them. See docs/week.md.

python examples/cloth_line.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from nni_nads.data.cloth import FAULTS, developed, weave

rng = np.random.default_rng(0)


def good() -> Image.Image:
    return Image.fromarray(developed(weave(rng), rng))


def faulty(kind: str) -> tuple[Image.Image, Image.Image]:
    """A photo and its mask."""
    whole = weave(rng)
    spoilt = FAULTS[kind](whole, rng)
    mask = Image.fromarray(np.abs(spoilt - whole) > 8).convert("L").filter(ImageFilter.MedianFilter)
    return Image.fromarray(developed(spoilt, rng)), mask


def stamped() -> Image.Image:
    """Good cloth, with the mark of a new supplier."""
    photo, (x, y) = good(), rng.integers(10, 100, 2).tolist()
    ImageDraw.Draw(photo).ellipse((x, y, x + 16, y + 16), outline=235, width=2)
    return photo


def save(photo: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    photo.save(path)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    makers = {
        "cloth/train/good": (90, good),
        "cloth/test/good": (20, good),
        "tuesday": (10, good),
        "wednesday": (12, stamped),
        "thursday": (12, stamped),
        "friday": (24, lambda: good().filter(ImageFilter.GaussianBlur(1.5))),
    }
    for folder, (count, make) in makers.items():
        for k in range(count):
            save(make(), root / folder / f"{k:03}.png")
    for kind in FAULTS:
        for day in ("tuesday", "thursday"):
            save(faulty(kind)[0], root / day / f"{kind}.png")
        for k in range(6):
            photo, mask = faulty(kind)
            save(photo, root / "cloth/test" / kind / f"{k:03}.png")
            save(mask, root / "cloth/ground_truth" / kind / f"{k:03}_mask.png")
