"""Frames that show no part to judge, or show it in another light than the good ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.masks import region_at
from ..extractors.extraction import InputSpec
from ..extractors.frame import FIGURES
from .spec import DetectorSpec

BLACK, BLOWN_OUT, EMPTY, UNKNOWN = "black", "blown out", "empty", "of no known kind"
SWAPPED, DARKER, BRIGHTER = "red and blue swapped", "darker", "brighter"
AS_A_WHOLE = "odd as a whole"
OF_THE_CAMERA = (BLACK, BLOWN_OUT, EMPTY, SWAPPED, DARKER, BRIGHTER)

_BLANK = 3  # times less light, room for more, or contrast than any good frame has
_FAR, _FAR_AT_LEAST, _FAR_OF_FEW = 1.5, 3.0, 8.0  # times the furthest good item; and in radii
_LIGHT = 0.08  # the share by which a frame is darker or brighter than all good ones
_COLOUR = 6.0  # grey levels, by which red less blue lies beyond all good frames'

Figures = Mapping[str, Any]  # a number for an item, or an array of them


def blank(
    figures: Figures, good: Figures, white: float = 255, times: float = _BLANK
) -> dict[str, Any]:
    """Whether frames are blank in each way, given arrays of the `good` ones' figures."""
    light, lights = _light(figures), _light(good)
    return {
        BLACK: times * light < float(lights.min()),
        BLOWN_OUT: times * (white - light) < white - float(lights.max()),
        EMPTY: times * figures["contrast"] < float(good["contrast"].min()),
    }


def white_of(spec: InputSpec) -> float:
    """The mean of a white frame, which is black outside a region."""
    region = spec.reading.region
    return 255 * float(region_at(region).mean()) if region else 255.0


class FrameCheck:
    """Against the calibration items, and those that updates have added."""

    def __init__(self, spec: DetectorSpec) -> None:
        self.white = white_of(spec.input)
        self.good = {
            name: np.array(spec.figures[name] + spec.accepted_figures.get(name, []))
            for name in spec.figures.keys() & {*FIGURES, "distance"}
        }

    def fails(self, figures: Mapping[str, Tensor]) -> Tensor:
        return torch.stack(list(self._faults(figures).values())).any(0)

    def cause(self, figures: Mapping[str, float], is_drifted: bool) -> str | None:
        """What is the matter with one frame as a whole, if anything."""
        if "distance" not in self.good:
            return None
        faults = self._faults(figures)
        if "red" in self.good:
            light, lights = _light(figures), _light(self.good)
            gap, gaps = figures["red"] - figures["blue"], self.good["red"] - self.good["blue"]
            beyond, mirrored = (max(gaps.min() - x, x - gaps.max()) for x in (gap, -gap))
            is_changed = is_drifted or faults[UNKNOWN]
            faults = {k: faults[k] for k in (BLACK, BLOWN_OUT, EMPTY)} | {
                SWAPPED: beyond > _COLOUR and mirrored < beyond / 4,
                DARKER: is_changed and light < (1 - _LIGHT) * lights.min(),
                BRIGHTER: is_changed and light > (1 + _LIGHT) * lights.max(),
                UNKNOWN: faults[UNKNOWN],
            }
        return next((name for name, holds in faults.items() if holds), None)

    def _faults(self, figures: Figures) -> dict[str, Any]:
        distances = self.good["distance"]
        limit = max(_FAR * float(distances.max()), _FAR_AT_LEAST) + _FAR_OF_FEW / len(distances)
        blanks = blank(figures, self.good, self.white) if "red" in self.good else {}
        return blanks | {UNKNOWN: figures["distance"] > limit}


def _light(figures: Figures) -> Any:
    return (figures["red"] + figures["green"] + figures["blue"]) / 3
