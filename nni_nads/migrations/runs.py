"""Run folders. A plan is migrated as it is read; the rest is upgraded in place, before new work."""

import shutil
from pathlib import Path

import torch

from ..files import read_json, write_bytes, write_json
from ..tensors import read_tensors, serialised
from . import detectors, records
from .records import Record

_DENSITIES = ["gaussian", "mixture", "memory-bank"]


def plan(record: Record) -> Record:
    if record["format"] >= 3:
        return record
    record = _plan_1(record)
    inspection, whole = record.get("inspection"), record.get("whole")
    ensembles = {
        view: {
            "choices": {"extractor": [view], "density": ["flow"]},
            "settings": records.settings(own),
        }
        for view, own in record["views"].items()
    }
    new: Record = record | {
        "format": 3,
        "recipe": {"name": "patches" if inspection else "whole-items" if whole else "likelihood"},
        "input": records.input_spec(record["input"], inspection),
        "ensembles": ensembles,
        "budget": [16_384, 512, 512, 16_384, 16_384],
    }
    if whole:
        (view,) = record["input"]["views"].values()
        new["input"]["extractors"] |= (described := records.descriptors(view["shape"]))
        choices = {"extractor": list(described), "context": ["flat"], "density": _DENSITIES}
        ensembles["whole"] = {
            "choices": choices | {"pooling": ["log"]},
            "settings": records.settings(whole),
        }
    if inspection:
        choices = {
            "scale": [str(scale) for scale in inspection["scales"]],
            "extractor": list(inspection["layers"]),
            "context": ["alone", "neighbours", "position", "whole-image"],
            "density": ["memory-bank"] if inspection.get("overlapped") else _DENSITIES,
            "pooling": ["peak", "area", "mean"],
        }
        ensembles["photo"] = {
            "choices": choices,
            "settings": records.settings(inspection["search"]),
        }
        new |= {key: inspection.get(key, {}) for key in ("groups", "overlapped", "sizes")}
        new["budget"] = [*inspection["budget"], inspection["budget"][0]]
    return new


def upgrade(folder: Path) -> None:
    """Each step can be repeated, and the plan is written last, so a kill loses nothing."""
    if (old := _plan_1(read_json(folder / "plan.json")))["format"] >= 3:
        return
    new = plan(old)
    for view, settings in old["views"].items():
        for stage in (folder / "search", *folder.glob("member-*")):
            _flow_stage(stage, view, settings, new["input"]["extractors"][view])
    for name in new["ensembles"].keys() - old["views"].keys():
        (folder / f"search/{name}.ckpt").unlink(missing_ok=True)  # of a search of seconds
        if (path := folder / f"search/{name}.json").exists():
            result = read_json(path)
            if "base" in result["members"][0]:
                members = [records.member(own) for own in result["members"]]
                write_json(
                    path,
                    result
                    | {"members": members, "distribution": records.choices(result["distribution"])},
                )
    if inspection := old.get("inspection"):
        for stage in folder.glob("member-*"):
            _photo_stage(stage)
        if inspection.get("overlapped"):
            shutil.rmtree(folder / "cache/maps", ignore_errors=True)  # of other candidates
        _cache(folder / "cache", old["validation"])
    write_json(folder / "plan.json", new)


def _plan_1(record: Record) -> Record:
    if record["format"] > 1:
        return record
    # A plan that names no optimiser has checkpoints that hold Adam's state.
    views = {view: {"optimizer": "adam"} | settings for view, settings in record["views"].items()}
    return record | {"format": 2, "input": records.input_1(record["input"], views), "views": views}


def _flow_stage(stage: Path, view: str, settings: Record, extractor: Record) -> None:
    path, weights = stage / f"{view}.json", stage / f"{view}.safetensors"
    _unshare(path, settings)
    if stage.name == "search":
        return
    if not path.exists() or "member" in (result := read_json(path)):
        return
    if "moments" not in (state := read_tensors(weights)):
        state = {f"density.flow.{name}": own for name, own in state.items()}
        if extractor["kind"] == "pixels":
            generator = torch.Generator().manual_seed(0)
            state["density.noise"] = torch.rand(extractor["shape"], generator=generator)
        write_bytes(weights, serialised(state | {"moments": detectors.identity()}))
    sizes = {key: settings[key] for key in ("levels", "depth", "width", "shared_cells")}
    sizes |= {key: settings[key] for key in ("extra_operations",) if settings.get(key)}
    member = records.flow_member(view, settings["space"], sizes, result.pop("architecture"), 0.5)
    write_json(path, result | {"member": member})


def _unshare(path: Path, settings: Record) -> None:
    """Each step now has choices of its own, so a search or a member under way starts again."""
    if settings["shared_cells"]:
        path.with_suffix(".ckpt").unlink(missing_ok=True)
        if path.exists() and "distribution" in (result := read_json(path)):
            result["distribution"] = records.unshared(result["distribution"], settings)
            write_json(path, result)


def _photo_stage(stage: Path) -> None:
    """Without the flow that it may have tried on its residuals."""
    path, weights = stage / "photo.json", stage / "photo.safetensors"
    if not path.exists() or "member" in (result := read_json(path)):
        return
    if "moments" not in (state := read_tensors(weights)):
        state = {name: own for name, own in state.items() if not name.startswith("flow.")}
        write_bytes(weights, serialised(detectors.member_state(state)))
    member = read_json(stage.parent / "search/photo.json")["members"][int(stage.name.split("-")[1])]
    write_json(path, result | {"member": member})


def _cache(cache: Path, validation: list[int]) -> None:
    """Its list of photos now says which good photo each of them shows."""
    if not (path := cache / "judged.json").exists():
        return
    names = read_json(path)
    turns = len(validation) / max(1, len(names["made"]))
    listing = {
        "good": [[name, [item]] for name, item in zip(names["good"], validation, strict=True)],
        "synthetic": [
            [name, [validation[int(k * turns + 1e-9)]]] for k, name in enumerate(names["made"])
        ],
        **{kind: [[name, [-1]] for name in names.get(kind, [])] for kind in ("known", "accepted")},
    }
    write_json(cache / "listing.json", listing)
    path.unlink()
