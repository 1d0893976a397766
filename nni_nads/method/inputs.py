"""What a fit of flows reads and models: pixels, rows, or a backbone's features."""

import logging
from collections.abc import Mapping

from ..backbones.backbone import Backbone
from ..common import hardware
from ..data.source import Shape
from ..errors import NadsError
from ..extractors import Extractor, check_length, find_extractor, planned_extractor
from ..extractors.base import Preview
from ..extractors.pixels import small_size
from ..run import presets
from ..settings import Settings
from .plan import space_class

log = logging.getLogger(__name__)


def modelled_extractors(
    settings: Settings, native: Shape, backbone: Backbone | None
) -> tuple[Preview, dict[str, Extractor]]:
    """Return how items of the `native` shape are read, and the extractors that get flows."""
    preview, kinds = (
        _rows(settings, native) if len(native) == 1 else _images(settings, native, backbone)
    )
    if settings.precision == "int8" and preview.backbone is None:
        raise NadsError(
            "The precision int8 is for a backbone, and this data is modelled with none."
        )
    # Rows go by the name of a backbone's vector, in files and in metrics.
    extractors = {"vector" if k == "rows" else k: planned_extractor(preview, k) for k in kinds}
    for name, extractor in extractors.items():
        what = "Rows" if extractor.kind == "rows" else f"The extractor {name}"
        check_length(what, extractor.shape[0])
    return preview, extractors


def flow_settings(
    settings: Settings, extractors: Mapping[str, Extractor], examples: int
) -> dict[str, Settings]:
    """Return the full settings of each extractor's ensemble, for so many training examples."""
    if settings.strategy == "fixed":  # flows have no default cell
        settings = settings.model_copy(update={"strategy": "uniform"})
    draws_alike = getattr(space_class(settings), "draws_alike", False)
    return {
        name: presets.for_flows(settings, extractor.form, extractor.shape, examples, draws_alike)
        for name, extractor in extractors.items()
    }


def is_photo(native: Shape) -> bool:
    """Tell whether a backbone has enough to see in images of this shape."""
    return min(native[1:]) >= (32 if native[0] == 3 else 64)


def open_backbone(name: str, settings: Settings) -> Backbone:
    precision = hardware.native_precision(settings.precision)
    return Backbone(name, precision=precision, device=hardware.device())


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
