"""What a recipe reads and extracts, and the ensembles that it fits to that."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .. import hardware, presets
from ..backbones import windows
from ..backbones.backbone import Backbone, BackboneSpec
from ..data.source import Shape
from ..densities import DENSITIES, find_density
from ..detection.spec import FLOW, Recipe
from ..errors import NadsError
from ..extractors import Extractor, find_extractor, planned_extractor
from ..extractors.alignment import Alignment
from ..extractors.base import Preview
from ..extractors.colour import COLOUR
from ..extractors.pixels import small_size
from ..extractors.tiling import Size, Tiling, side_of
from ..parts import find
from ..settings import Precision, Settings
from .plan import PHOTO, WHOLE, EnsemblePlan
from .prior import COARSE_SCALE, FINE_SCALE, learned_gains
from .recipe import is_photo, open_backbone

log = logging.getLogger(__name__)

SEEN_SHARE = 0.5  # of a patch's side, which a defect must span to be seen
_MAX_VECTOR_LENGTH = 8192  # each member holds a square matrix of this side
_DESCRIPTOR_SIDES = (14, 8)
_MAX_PATCHES = 300_000  # of one photo
_MAX_CAMERAS, _MIN_OF_A_CAMERA = 4, 5
_MAX_SIZE_RATIO = 2  # of a photo's side to the typical one, before it is zoomed differently

Extractors = dict[str, Extractor]


def preview_of(
    settings: Settings, recipe: Recipe, native: Shape, backbone: Backbone | None
) -> tuple[Preview, Extractors]:
    """How items are read, and the extractors that get an ensemble of flows each."""
    if recipe.name == "patches":
        size = settings.size or (presets.BACKBONE_SIDE, presets.BACKBONE_SIDE)
        return Preview(settings, native, (3, *size), backbone), {}
    preview, kinds = (
        _rows(settings, native) if len(native) == 1 else _images(settings, native, backbone)
    )
    if settings.precision == "int8" and preview.backbone is None:
        raise NadsError(
            "The precision int8 is for a backbone, and this data is modelled with none."
        )
    # Rows go by the name of a backbone's vector, in files and in metrics.
    extractors = {"vector" if k == "rows" else k: planned_extractor(k, preview) for k in kinds}
    for name, own in extractors.items():
        _check_length("Rows" if own.kind == "rows" else f"The extractor {name}", own.shape[0])
    return preview, extractors


def candidate_extractors(recipe: Recipe, preview: Preview) -> Extractors:
    """Among which the search for defects chooses: ours for this data, or those that are named."""
    fields: dict[str, tuple[str, dict[str, float]]] = {}
    if recipe.name == "patches" and preview.backbone:
        layers = preview.backbone.network.searched_layers()
        fields = {name: ("backbone-layer", layer._asdict()) for name, layer in layers.items()}
        fields[COLOUR] = (COLOUR, {})
    elif recipe.name == "whole-items" and len(preview.shape) == 1:
        fields = {kind: (kind, {}) for kind in ("standardised", "damped", "direction")}
    elif recipe.name == "whole-items":
        for side in (min(own, max(preview.shape[1:])) for own in _DESCRIPTOR_SIDES):
            fields[f"edges-{side}"] = ("edge-histograms", {"side": side})
            fields[f"shades-{side}"] = ("shades", {"side": side})
    extractors, proven = {}, learned_gains()[0]["extractor"]
    usual = proven if proven.keys() <= fields.keys() else fields
    for name in preview.settings.extractors or usual:
        find("extractor", name, fields)  # refuses an unknown name, and says which there are
        kind, own = fields.get(name, (name, {}))
        extractors[name] = planned_extractor(kind, preview, **own)
        shape = extractors[name].shape
        _check_length(f"The extractor {name}", shape[0] if preview.backbone else math.prod(shape))
    return extractors


def tiling_of(preview: Preview, sizes: Sequence[Size]) -> tuple[Tiling, list[int]]:
    """With the scales to search, ascending."""
    assert preview.backbone is not None
    heights, widths = zip(*sizes, strict=True)
    typical, stride = (
        (round(np.median(heights)), round(np.median(widths))),
        preview.backbone.network.stride,
    )
    sides, side = list(map(side_of, sizes)), side_of(typical)
    scales = _scales(preview.settings, side, stride)
    held = (max(min(sides), side / _MAX_SIZE_RATIO), min(max(sides), side * _MAX_SIZE_RATIO))
    counts = Counter(sizes).values()
    if (
        len(counts) <= _MAX_CAMERAS
        and min(counts) >= _MIN_OF_A_CAMERA
        and not preview.settings.smallest_defect
    ):
        held = (side, side)  # each size is another camera's, and gets the same number of patches
    return Tiling(typical=typical, sides=held, finest=scales[-1], stride=stride), scales


def aligned_if_better(
    settings: Settings, tiling: Tiling, scales: list[int], photos: Iterable[np.ndarray]
) -> tuple[Tiling, list[int]]:
    """The patches that the background no longer takes go to the part, as far as it has pixels."""
    alignment = Alignment.fit(tiling.read(pixels).batch() for pixels in photos)
    if alignment and not (settings.size or settings.smallest_defect):
        zoom = max(1, min(1 / alignment.share, side_of(tiling.typical) / scales[-1]))
        scales = [round(zoom * scale) for scale in scales]
    return tiling.model_copy(update={"alignment": alignment, "finest": scales[-1]}), scales


def backbone_of(preview: Preview, tiling: Tiling | None) -> BackboneSpec | None:
    """A defect is a local matter, so photos of one product are looked at in windows."""
    if preview.backbone is None:
        return None
    return preview.backbone.spec.model_copy(update={"window": windows.SIDE if tiling else None})


def precision_of(preview: Preview, tiling: Tiling | None) -> Precision:
    """Photos of one product take int8, which detects as well, unless another is asked for."""
    settings, backbone = preview.settings, preview.backbone
    is_free = "precision" not in settings.model_fields_set and backbone and backbone.gains_by_int8
    return "int8" if is_free and tiling else hardware.native_precision(settings.precision)


def flow_ensembles(
    settings: Settings, extractors: Mapping[str, Extractor], examples: int
) -> dict[str, EnsemblePlan]:
    if settings.strategy == "fixed":  # flows have no default cell
        settings = settings.model_copy(update={"strategy": "uniform"})
    return {
        name: EnsemblePlan(
            choices={"extractor": [name], "density": [FLOW]},
            settings=presets.for_flows(settings, own.form, own.shape, examples),
        )
        for name, own in extractors.items()
    }


def defect_ensembles(
    settings: Settings, extractors: Sequence[str], scales: Sequence[int]
) -> dict[str, EnsemblePlan]:
    if not extractors:
        return {}
    search = presets.filled(settings, presets.DEFECTS, space="defects")
    densities = [name for name in settings.densities or DENSITIES if find_density(name)]
    choices = {
        "extractor": list(extractors),
        "context": ["flat"],
        "density": densities,
        "pooling": ["log"],
    }
    if not scales:
        return {WHOLE: EnsemblePlan(choices=choices, settings=search)}
    choices = {"scale": list(map(str, scales))} | choices
    choices["context"] = ["alone", "neighbours", "position", "template", "whole-image"]
    choices["pooling"] = ["peak", "contrast", "area"]  # a mean finds drawn faults, and few real
    if not settings.densities:  # on patches it detects as a Gaussian does, and takes longer
        densities.remove("mixture")
    return {PHOTO: EnsemblePlan(choices=choices, settings=search)}


def _check_length(what: str, length: int) -> None:
    if length > _MAX_VECTOR_LENGTH:
        raise NadsError(f"{what} may hold {_MAX_VECTOR_LENGTH} numbers, but these hold {length}.")


def _rows(settings: Settings, native: Shape) -> tuple[Preview, tuple[str, ...]]:
    of_images = {"pixels", "map", "vector"}.intersection(settings.views)
    if settings.features not in ("auto", "none") or settings.size or of_images:
        raise NadsError(
            "`features`, `size` and the extractors pixels, map and vector apply to images, but the "
            "data is rows of numbers."
        )
    return Preview(settings, native, native, None), settings.views or ("rows",)


def _images(
    settings: Settings, native: Shape, backbone: Backbone | None
) -> tuple[Preview, tuple[str, ...]]:
    if "rows" in settings.views:
        raise NadsError("The extractor rows applies to rows of numbers, but the data holds images.")
    features = _features(settings, native)
    if features in ("none", "pixels"):
        kinds = settings.views or ("pixels",)
        if needy := [kind for kind in kinds if find_extractor(kind).uses_backbone]:
            raise NadsError(
                f"The extractor {needy[0]} needs a backbone, but features is {features}."
            )
        size = settings.size or small_size(native[1:], settings.preset)
        return Preview(settings, native, (native[0], *size), None), kinds
    name, pixels = features.removesuffix("+pixels"), ("pixels",) * features.endswith("+pixels")
    kinds = (*(settings.views or ("vector", "map")), *pixels)
    plain = [kind for kind in kinds if not find_extractor(kind).uses_backbone]
    if len(plain) == len(kinds):
        raise NadsError(f"No extractor uses the backbone {name}. Add map or vector to `views`.")
    size = settings.size or (presets.BACKBONE_SIDE, presets.BACKBONE_SIDE)
    shape = (native[0] if plain else 3, *size)
    return Preview(settings, native, shape, backbone or open_backbone(name, settings)), kinds


def _features(settings: Settings, native: Shape) -> str:
    if settings.features != "auto":
        return settings.features
    if settings.views:
        needed = any(find_extractor(kind).uses_backbone for kind in settings.views)
        return presets.DEFAULT_BACKBONE if needed else "none"
    if settings.preset == "paper" or not is_photo(native):
        return "none"
    if "space" in settings.model_fields_set:
        log.warning(
            f"With the space {settings.space} and no `features`, these photos are modelled as "
            "small pixels, with no backbone. Say so with --features none, or give the space a "
            "backbone's features with --views map or --views vector."
        )
        return "none"
    return presets.DEFAULT_BACKBONE


def _scales(settings: Settings, side: float, stride: int) -> list[int]:
    scales = (round(side_of(settings.size)),) if settings.size else (COARSE_SCALE, FINE_SCALE)
    if settings.smallest_defect is None:
        return list(scales)
    needed = math.ceil(SEEN_SHARE * stride * side / settings.smallest_defect)
    if (patches := (needed / stride) ** 2) > _MAX_PATCHES:
        least = math.ceil(SEEN_SHARE * side / math.sqrt(_MAX_PATCHES))
        raise NadsError(
            f"Defects of {settings.smallest_defect:g} pixels would take {patches:,.0f} "
            f"patches a photo, and the limit is {_MAX_PATCHES:,}. Raise smallest_defect to "
            f"{least}, or crop the photos."
        )
    finest = next((scale for scale in scales if scale >= needed), needed)
    return [*(scale for scale in scales if 1.4 * scale < finest), finest]
