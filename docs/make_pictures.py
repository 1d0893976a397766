"""Draw the docs' pictures from scikit-image's textures, which are in the public domain.

python benchmarks/defect_data.py TEXTURES
nads fit TEXTURES/brick/train --out RUN --size 112 --max-items 90
python docs/make_pictures.py RUN TEXTURES/brick
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from nni_nads import Detector
from nni_nads.evaluation.made_defects import scratch, spot, with_flaw
from nni_nads.files import write_bytes
from nni_nads.report.pictures import png, with_heat

STAGES = {
    "1  Prepare": "Split the good photos.\nCache a backbone's features.",
    "2  Search": "Draw flaws on held-out ones.\nLearn where and how to look.",
    "3  Members": "Fit densities that differ,\nand flows on top of them.",
    "4  Assemble": "Join their maps.\nCalibrate the alarm.",
}


def heat_maps(detector: Detector, paths: list[Path]) -> Figure:
    figure = Figure(figsize=(1.5 * len(paths), 3.3), layout="constrained")
    columns = figure.subplots(2, len(paths)).T
    heats, verdicts = detector.explain(paths).heat, detector.predict(paths)
    found = zip(heats - heats[verdicts > 0].max(), verdicts, strict=True)  # one floor for all
    for (top, bottom), path, (heat, verdict) in zip(columns, paths, found, strict=True):
        image = Image.open(path).convert("RGB")
        top.imshow(image)
        top.set_title(path.stem.partition("-")[2] or "good", size=10)
        bottom.imshow(with_heat(image, heat))
        bottom.set_xlabel("flagged" if verdict < 0 else "passed", size=10)
    for axes in figure.axes:
        axes.set(xticks=[], yticks=[])
    return figure


def stages(detector: Detector, good: list[Path], bad: Path) -> Figure:
    photos = [np.atleast_3d(Image.open(path)) for path in good]
    rng = np.random.default_rng(1)
    flawed = [with_flaw(p, p, f, 30, rng) for p, f in zip(photos, (spot, scratch) * 2, strict=True)]

    def square(four: list[np.ndarray]) -> np.ndarray:
        return np.vstack([np.hstack(four[:2]), np.hstack(four[2:])]).repeat(3, axis=2)

    figure = Figure(figsize=(9, 2.9))
    panels = figure.subplots(1, 4, gridspec_kw={"wspace": 0.45, "left": 0.04, "right": 0.96})
    heat = detector.explain([bad]).heat[0]
    panels[0].imshow(square(photos))
    panels[1].imshow(square(flawed))
    panels[2].imshow(heat, cmap="magma")
    panels[3].imshow(with_heat(Image.open(bad), heat - np.quantile(heat, 0.9)))
    for axes, (title, text) in zip(panels, STAGES.items(), strict=True):
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, weight="bold", size=11)
        axes.set_xlabel(text, size=9)
    for axes in panels[:-1]:
        arrow = {"arrowstyle": "-|>", "color": "0.3", "linewidth": 2}
        axes.annotate("", (1.4, 0.5), (1.05, 0.5), "axes fraction", arrowprops=arrow)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("texture", type=Path)
    options = parser.parse_args()
    fitted, folder = Detector.load(options.run), Path(__file__).with_name("pictures")
    normal, defective = (sorted((options.texture / p).iterdir())[:4] for p in ("good", "defect"))
    write_bytes(folder / "heat.png", png(heat_maps(fitted, normal[:2] + defective)))
    write_bytes(folder / "stages.png", png(stages(fitted, normal, defective[0])))
