"""Which views a run models, and the shape at which it reads its items."""

import logging

from .. import hardware, presets
from ..backbones.backbone import Backbone
from ..data.source import Shape, Source
from ..errors import NadsError
from ..settings import Settings
from ..views import find_view, planned_view
from ..views.base import Scene
from ..views.observer import InputSpec
from ..views.pixels import small_size

log = logging.getLogger(__name__)

MAX_VECTOR_LENGTH = 8192  # each member holds a square matrix of this side


def plan_input(settings: Settings, source: Source) -> InputSpec:
    native = source.shape
    scene, kinds = (_rows if len(native) == 1 else _images)(settings, native)
    if settings.precision == "int8" and scene.backbone is None:
        raise NadsError(
            "The precision int8 is for a backbone, and this data is modelled with none."
        )
    # Rows go by the name of a backbone's vector, in files and in metrics.
    views = {"vector" if kind == "rows" else kind: planned_view(kind, scene) for kind in kinds}
    for name, view in views.items():
        if view.shape[0] > MAX_VECTOR_LENGTH:
            what = "Rows" if view.kind == "rows" else f"The view {name}"
            raise NadsError(
                f"{what} may hold {MAX_VECTOR_LENGTH} numbers, but these hold {view.shape[0]}."
            )
    return InputSpec(
        shape=scene.shape,
        views=views,
        backbone=scene.backbone.spec if scene.backbone else None,
        precision=hardware.native_precision(settings.precision),
        reading=source.reading,
    )


def open_backbone(name: str, settings: Settings) -> Backbone:
    precision = hardware.native_precision(settings.precision)
    return Backbone(name, precision=precision, device=hardware.device())


def _rows(settings: Settings, native: Shape) -> tuple[Scene, tuple[str, ...]]:
    of_images = {"pixels", "map", "vector"}.intersection(settings.views)
    if settings.features not in ("auto", "none") or settings.size or of_images:
        raise NadsError(
            "`features`, `size` and the views pixels, map and vector apply to images, but the data "
            "is rows of numbers."
        )
    return Scene(settings, native, native, None), settings.views or ("rows",)


def _images(settings: Settings, native: Shape) -> tuple[Scene, tuple[str, ...]]:
    if "rows" in settings.views:
        raise NadsError("The view rows applies to rows of numbers, but the data holds images.")
    features = features_for(settings, native)
    if features in ("none", "pixels"):
        kinds = settings.views or ("pixels",)
        if needy := [kind for kind in kinds if find_view(kind).uses_backbone]:
            raise NadsError(f"The view {needy[0]} needs a backbone, but features is {features}.")
        size = settings.size or small_size(native[1:], settings.preset)
        return Scene(settings, native, (native[0], *size), None), kinds

    name, pixels = features.removesuffix("+pixels"), ("pixels",) * features.endswith("+pixels")
    kinds = (*(settings.views or ("vector", "map")), *pixels)
    plain = [kind for kind in kinds if not find_view(kind).uses_backbone]
    if len(plain) == len(kinds):
        raise NadsError(f"No view uses the backbone {name}. Add the view map or vector.")
    backbone = open_backbone(name, settings)
    size = settings.size or (presets.BACKBONE_SIDE, presets.BACKBONE_SIDE)
    return Scene(settings, native, (native[0] if plain else 3, *size), backbone), kinds


def is_photo(native: Shape) -> bool:
    """Whether a backbone has enough to see."""
    return min(native[1:]) >= (32 if native[0] == 3 else 64)


def features_for(settings: Settings, native: Shape) -> str:
    if settings.features != "auto":
        return settings.features
    if settings.views:
        needed = any(find_view(kind).uses_backbone for kind in settings.views)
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
