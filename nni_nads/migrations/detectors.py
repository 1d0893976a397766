"""Upgrading stored detectors as they load. Their JSON and their weights may differ in format."""

import io
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from itertools import pairwise

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..common.hardware import has_bfloat16
from ..common.tensors import under
from . import records
from .records import Record

Tensors = dict[str, Tensor]

_SCALE_COLUMNS_1 = ("default", "likelihood", "waic", "disagreement", "typicality", "local")
_TENSOR_NAMES_1 = {
    r"views\.vector\.usual_surprise": None,  # stored, but never used
    r"views\.(\w+)\.usual_surprise": r"fitted.\1.local.state_usual",
    r"views\.(\w+)\.(volume|joint)_typicality\.(\w+)": r"fitted.\1.typicality.state_\2_\3",
    r"views\.(.+)": r"flows.\1",
    r"scales": None,
}
_TENSOR_NAMES_3 = {
    r"fitted\.([^.]+)\.(local|typicality)\.(\w+)_usual": r"ensembles.\1.scores.\2.\3_moments",
    r"fitted\.([^.]+)\.(.+)": r"ensembles.\1.scores.\2",
    r"flows\.([^.]+)\.members\.(\d+)\.(.+)": r"ensembles.\1.members.\2.density.flow.\3",
    r"inspector\.corrections\.(\d+)\.centres": r"ensembles.photo.members.\1.accepted",
    r"(flows|inspector|whole|gallery)\..+": None,  # the rest of these is rebuilt
}


_TENSOR_NAMES_4 = {
    r"(ensembles\.[^.]+)\.members\.0\.density\.noise": r"\1.noise",
    r"ensembles\.[^.]+\.members\.\d+\.(density\.noise|moments)": None,
    r"(ensembles\.[^.]+\.members\.\d+)\.density\.flow\.(.+)": r"\1.\2",
}
_SEALED_4 = ("input", "ensembles", "inspection", "default", "calibration")
_UNSTORED_4 = {
    "smoothing": {
        "points": 999, "suspects_room": 0.5, "skewness": 1.14, "prior_spread": 0.2,
        "prior_items": 2,
    },
    "frame_limits": {
        "blank": 3.0, "far": 1.5, "far_at_least": 3.0, "far_of_few": 8.0, "light": 0.08,
        "colour": 6.0,
    },
    "mask_levels": {"highest": 0.6, "lowest": 0.1},
}  # fmt: skip


def sealed_keys(record: Record, todays: Collection[str]) -> Collection[str]:
    """Return the fields of `detector.json` that its hash covers. Format 1 has no hash."""
    if record["format"] > 4:
        return todays
    return (*_SEALED_4, *["whole"] * (record["format"] < 4)) if "sha256" in record else ()


def holds_gallery(record: Record) -> bool:
    """Tell whether the detector's own files hold pictures and paths, as up to format 2."""
    weights_format = min(record["format"], record.get("weights_format", 3))
    return weights_format < 3


def upgraded(
    record: Record, tensors: Tensors, weights_format: int
) -> tuple[Record, Tensors, Record]:
    """Return today's JSON and tensors, and the gallery if the detector's own files hold one."""
    fields = {key: record.get(key, []) for key in ("references", "suspects", "suspect_scores")}
    shown = fields | {"tensors": gallery(tensors)} if fields["references"] else {}
    if record["format"] == 1:
        record = _record_1(record)
    if record["format"] < 4:
        record = _record_3(record, tensors)
    if weights_format == 1:
        tensors = _tensors_1(tensors, record)
    if record["format"] < 5:
        record = _record_4(record)
    if record["format"] < 6:
        record = _record_5(record)
    if record["format"] < 7:
        record = _record_6(record)
    if weights_format < 4:
        tensors = _tensors_3(tensors, record)
    return record, _tensors_4(tensors, record) if weights_format < 5 else tensors, shown


def gallery(tensors: Tensors) -> Tensors:
    """Convert an old gallery, the report's pictures of normal items, to one tensor for each file.

    Format 1 stored raw thumbnails, and later formats stored image files laid end to end.
    """
    if not (stored := under("gallery.", tensors)):
        return tensors
    for kind in ("references", "suspects"):
        if (pictures := stored.pop(kind)).ndim == 4:
            files = [_png(picture) for picture in pictures]
        else:
            content = pictures.numpy().tobytes()
            count = int.from_bytes(content[:8], "little")
            ends = 8 * (count + 1) + np.frombuffer(content[8 : 8 * (count + 1)], "<i8")
            files = [content[a:b] for a, b in pairwise([8 * (count + 1), *ends.tolist()])]
        for k, file in enumerate(files):
            stored[f"{kind}.{k}"] = torch.from_numpy(np.frombuffer(file, np.uint8).copy())
    return stored | {name: tensors[name] for name in tensors.keys() & {"json"}}


def _record_1(record: Record) -> Record:
    """Convert a detector's JSON from format 1 to format 3."""
    _check_unedited_1(record)
    ensembles = {}
    for view, old in record["ensembles"].items():
        unit = {"unit": old["score_unit"]}
        scores: dict[str, Record] = {
            "likelihood": unit,
            "waic": unit | {"penalty": old["score_lambda"]},
            "disagreement": unit,
            "typicality": {"neighbours": 5, "closest": 1e-9},
        }
        scores |= {} if view == "vector" else {"local": {"share": 0.01}}
        scores = {name: {"kind": name} | fields for name, fields in scores.items()}
        ensembles[view] = old | {"smoothing": 0.5, "scores": scores}
    shapes = records.input_1(record["input"], record["ensembles"])
    return record | {"version": None, "fitted": None, "input": shapes, "ensembles": ensembles}


def _check_unedited_1(record: Record) -> None:
    """Refuse an edited file of format 1, which has no hash but states its shape and bits twice."""
    given, spec = record["settings"], record["input"]
    shape = next(iter(spec["views"].values()))
    if spec["backbone"]:
        shape = [spec["shape"][0], *(given.get("size") or (224, 224))]
    if spec["shape"] != shape:
        raise LookupError("input.shape")
    if "pixels" in spec["views"] and record["ensembles"]["pixels"]["bits"] != given.get("bits", 8):
        raise LookupError("ensembles.pixels.bits")


def _record_3(record: Record, tensors: Tensors) -> Record:
    """Convert a detector's JSON from format 2 or 3 to format 4, which lists all ensembles alike."""
    inspection, whole = record.get("inspection"), record.get("whole")
    ensembles = {}
    for view, old in record["ensembles"].items():
        flow = (view, old["space"], old["sizes"])
        members = [records.flow_member(*flow, a, old["smoothing"]) for a in old["architectures"]]
        distribution = records.unshared(old["distribution"], old["sizes"])
        ensembles[view] = old | {"members": members, "distribution": distribution}
    new: Record = record | {
        "format": 4,
        "recipe": {"name": "patches" if inspection else "whole-items" if whole else "likelihood"},
        "settings": records.settings(record["settings"]),
        "input": records.input_spec(record["input"], inspection),
        "ensembles": ensembles,
        "figures": record.get("heat_calibration", {}),
        "default": [
            {"ensemble": term["view"], "score": term["score"], "offset": term.get("handicap", 0)}
            for term in record["default"]
        ],
    }
    if "local" in record["calibration"] and not new["figures"]:
        new["figures"] = {"hottest": record["calibration"]["local"]}  # the closest that was stored
    if whole:
        ensembles["whole"] = _ensemble_3(whole)
        described = records.descriptors(record["input"]["views"][whole["view"]]["shape"])
        if len(columns := tensors["whole.columns"].tolist()):
            fields = {"centre": columns[0], "spread": columns[1]}
            described = {name: extractor | fields for name, extractor in described.items()}
        new["input"]["extractors"] |= described
    if inspection:
        heat = {"size": inspection["heat_size"], "surround": inspection.get("surround", 0.0)}
        ensembles["photo"] = _ensemble_3(inspection) | {"heat": heat | {"cap": 4.0}}
    return new


def _ensemble_3(record: Record) -> Record:
    return record | {"members": list(map(records.member, record["members"]))}


def _record_4(record: Record) -> Record:
    """Convert a detector's JSON from format 4 to 5, which stores constants that 4 had in code."""
    ensembles = {}
    for name, old in record["ensembles"].items():
        if old["members"][0]["density"] == "flow":
            flows = [member["flow"] for member in old["members"]]
            new = {"kind": "flows", "members": flows, "smoothing": flows[0].get("smoothing", 0.0)}
        else:
            heat = old.get("heat") and old["heat"] | {
                "background": old.get("background"),
                "dimming": 0.4,
            }
            members = list(map(records.member_4, old["members"]))
            new = {
                "kind": "patches",
                "members": members,
                "hottest": old.get("hottest", 1),
                "heat": heat,
            }
        scores = {
            key: score | {"reads_latents": False} if key == "typicality" else score
            for key, score in old["scores"].items()
        }
        ensembles[name] = old | new | {"scores": scores}
    changes = {"format": 5, "ensembles": ensembles, "input": records.input_4(record["input"])}
    if record.get("float32_calibration") and not has_bfloat16():
        changes["calibration"] = record["float32_calibration"]
    return record | _UNSTORED_4 | changes


def _record_5(record: Record) -> Record:
    """Convert a detector's JSON from format 5 to 6, whose new fields it sets as 5 behaved."""
    reading = record["input"].get("reading", {}) | {"knees": None}
    ensembles = {
        name: old | {"scores": {key: _score_5(key, score) for key, score in old["scores"].items()}}
        for name, old in record["ensembles"].items()
    }
    extractors = {
        name: old | {"blur": 0.0} if old["kind"] == "colour" else old
        for name, old in record["input"]["extractors"].items()
    }
    spec = record["input"] | {"reading": reading, "extractors": extractors}
    changes = {"format": 6, "ensembles": ensembles, "input": spec}
    return record | changes | {"smoothing": record["smoothing"] | {"suspects_fence": 0.0}}


def _record_6(record: Record) -> Record:
    """Convert a detector's JSON from format 6 to 7: its flows had no context, and did not clip."""
    record = deepcopy(record)
    for member in (m for each in record["ensembles"].values() for m in each["members"]):
        if member.get("space") == "adaptive-glow":
            levels = range(member["sizes"]["levels"])
            member["architecture"] |= {f"level{k}_context": "zero" for k in levels}
            member["sizes"]["clips"] = False
    return record | {"format": 7}


def _score_5(name: str, old: Record) -> Record:
    """Name the statistics that `typicality` read in format 5."""
    if name != "typicality":
        return old
    if (new := old | {"relative": {}, "softness": 0.0}).pop("reads_latents"):
        return new | {"groups": {"density": ["densities"], "joint": ["members"]}, "folds": 5}
    groups = {"volume": ["volumes"], "joint": ["levels", "disagreement"]}
    return new | {"groups": groups, "folds": 1}


def _tensors_4(stored: Tensors, record: Record) -> Tensors:
    """Convert a detector's weights from format 4 to format 5."""
    flows = tuple(f"ensembles.{k}." for k, e in record["ensembles"].items() if e["kind"] == "flows")
    new = {name: x for name, x in stored.items() if not name.startswith(flows)}
    new |= _renamed({k: x for k, x in stored.items() if k not in new}, _TENSOR_NAMES_4)
    for bank in [name.removesuffix("glance") for name in new if name.endswith("density.glance")]:
        glance = int(new.pop(f"{bank}glance"))
        new[f"{bank}lookup"] = torch.tensor(
            [glance, 8, min(8, 2 * len(new[f"{bank}centres"]) // glance)]
        )
    if (accepted := new.get("accepted.embeddings")) is not None:
        new |= {"accepted.scaling": torch.ones(1), "accepted.blur": torch.zeros(len(accepted))}
    return new


def _tensors_1(stored: Tensors, record: Record) -> Tensors:
    """Convert a detector's weights from format 1 to format 3."""
    renamed = _renamed(stored, _TENSOR_NAMES_1)
    for row, (view, ensemble) in enumerate(record["ensembles"].items()):
        for score in ensemble["scores"]:
            scale = stored["scales"][row, _SCALE_COLUMNS_1.index(score)]
            renamed[f"fitted.{view}.{score}.scale"] = scale
    return renamed


def _tensors_3(stored: Tensors, record: Record) -> Tensors:
    """Convert a detector's weights from format 2 or 3 to format 4."""
    renamed = _renamed(stored, _TENSOR_NAMES_3)
    for name, ensemble in record["ensembles"].items():
        if record["input"]["extractors"].get(name, {}).get("kind") == "pixels":
            renamed[f"ensembles.{name}.noise"] = stored[f"flows.{name}.noise"]
        for k in range(len(ensemble["members"]) if ensemble["kind"] == "patches" else 0):
            if name == "photo":
                state, moments = (
                    under(f"inspector.members.{k}.", stored),
                    stored["inspector.usual"][k],
                )
            else:
                moments = torch.stack([torch.tensor([0.0, 1.0]), stored["whole.usual"][:, k]])
                state = under(f"whole.members.{k}.", stored)
            names = {"trend": "trend", "owners": "density.groups"}
            state = {names.get(key, f"density.{key}"): x for key, x in state.items()}
            renamed |= {
                f"ensembles.{name}.members.{k}.{key}": x
                for key, x in (state | {"moments": moments}).items()
            }
    return renamed


def _renamed(tensors: Tensors, names: Mapping[str, str | None]) -> Tensors:
    """Rename each tensor by the first pattern that matches, or drop it if that maps to None."""
    renamed = {}
    for name, tensor in tensors.items():
        old = next((pattern for pattern in names if re.fullmatch(pattern, name)), None)
        if old is None:
            renamed[name] = tensor
        elif new := names[old]:
            renamed[re.sub(f"^{old}$", new, name)] = tensor
    return renamed


def _png(picture: Tensor) -> bytes:
    content = io.BytesIO()
    Image.fromarray(picture.permute(1, 2, 0).squeeze(2).numpy()).save(content, "png")
    return content.getvalue()
