"""From what earlier releases stored to today's format.

The numbers here are those that the release had in its code. They must never follow a default.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .spec import DetectorSpec

Record = dict[str, Any]

_SCALE_COLUMNS_1 = ("default", "likelihood", "waic", "disagreement", "typicality", "local")
_TENSOR_NAMES_1 = {
    r"views\.(\w+)\.usual_surprise": r"fitted.\1.local.state_usual",
    r"views\.(\w+)\.(volume|joint)_typicality\.(\w+)": r"fitted.\1.typicality.state_\2_\3",
    r"views\.(.+)": r"flows.\1",
    r"gallery\..+": r"\g<0>",
}


def detector(record: Record) -> Record:
    """Format 3 may lack the gallery, which the earlier ones hold in their own two files."""
    return (_detector_1(record) if record["format"] == 1 else record) | {"format": 3}


def _detector_1(record: Record) -> Record:
    ensembles = record["ensembles"]
    _check_unedited_1(record)
    return record | {
        "weights_format": 1,
        "version": None,
        "fitted": None,
        "input": _input_1(record["input"], ensembles),
        "ensembles": {view: _ensemble_1(view, own) for view, own in ensembles.items()},
    }


def plan(record: Record) -> Record:
    if record["format"] > 1:
        return record
    # A plan that names no optimiser has checkpoints that hold Adam's state.
    views = {view: {"optimizer": "adam"} | settings for view, settings in record["views"].items()}
    return record | {"format": 2, "input": _input_1(record["input"], views), "views": views}


def tensors(stored: dict[str, Tensor], format: int, spec: DetectorSpec) -> dict[str, Tensor]:
    if format > 1:
        return stored
    renamed = {}
    for name, tensor in stored.items():
        for old, new in _TENSOR_NAMES_1.items():
            if match := re.fullmatch(old, name):
                renamed[match.expand(new)] = tensor
                break
    renamed.pop("fitted.vector.local.state_usual", None)  # stored, but never used
    for row, (view, ensemble) in enumerate(spec.ensembles.items()):
        for score in ensemble.scores:
            scale = stored["scales"][row, _SCALE_COLUMNS_1.index(score)]
            renamed[f"fitted.{view}.{score}.scale"] = scale
    return renamed


def _check_unedited_1(record: Record) -> None:
    """Format 1 has no hash of its own, but says its shape and its bits twice."""
    given, own = record["settings"], record["input"]
    shape = next(iter(own["views"].values()))
    if own["backbone"]:
        shape = [own["shape"][0], *(given.get("size") or (224, 224))]
    if own["shape"] != shape:
        raise LookupError("input.shape")
    if "pixels" in own["views"] and record["ensembles"]["pixels"]["bits"] != given.get("bits", 8):
        raise LookupError("ensembles.pixels.bits")


def _input_1(record: Record, by_view: Mapping[str, Record]) -> Record:
    def view(name: str) -> Record:
        if name == "pixels":
            return {"kind": "pixels", "bits": by_view[name]["bits"], "compared_side": 16}
        if name == "map":
            return {"kind": "map", "depth": 5 / 12, "stride": 16, "normalised": True}
        return {"kind": "vector", "normalised": True} if record["backbone"] else {"kind": "rows"}

    views = {name: view(name) | {"shape": shape} for name, shape in record["views"].items()}
    return record | {"views": views}


def _ensemble_1(view: str, record: Record) -> Record:
    unit = record["score_unit"]
    scores: dict[str, Record] = {
        "likelihood": {"unit": unit},
        "waic": {"unit": unit, "penalty": record["score_lambda"]},
        "disagreement": {"unit": unit},
        "typicality": {"neighbours": 5, "closest": 1e-9},
    }
    if view != "vector":
        scores["local"] = {"share": 0.01}
    return record | {"smoothing": 0.5, "scores": {k: {"kind": k} | v for k, v in scores.items()}}
