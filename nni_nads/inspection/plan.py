"""What a fit on photos decides before it starts: how to read them, and the ensemble's members.

Nothing is searched: the three members were chosen on the real defects of eight products.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np

from ..data.source import Shape
from ..densities import find_density
from ..errors import NadsError
from ..extractors.colour import COLOUR
from ..run.plan import Plan
from ..settings import Settings
from .alignment import Alignment
from .member import MemberSpec
from .pooling import AREA, CONTRAST, LOG
from .reading import PhotoInput
from .tiling import Size, Tiling, side_of

COARSE_SCALE, FINE_SCALE = 224, 420  # one window of DINOv2's attention, and four
_ACROSS = 224  # pixels that a long strip keeps across its short side, at the fine scale
SEEN_SHARE = 0.5  # of a patch's side, which a defect must span to be seen
_MAX_PATCHES = 300_000  # of one photo
_MAX_CAMERAS, _MIN_OF_A_CAMERA = 4, 5
_MAX_SIZE_RATIO = 2  # of a photo's side to the typical one, before it is zoomed differently
_DESCRIPTOR_SIDES = (14, 8)


class PhotoPlan(Plan):
    input: PhotoInput
    members: list[MemberSpec]
    overlapped: dict[int, list[int]] = {}  # by item: the other groups that show a piece of it
    bank_size: int  # the patches that a memory bank holds of each kind of product,
    is_bank_shared: bool = False  # or of all together, where more would break a latency
    seed: int


def photo_members(
    settings: Settings,
    layers: Sequence[str],
    tiling: Tiling,
    scales: Sequence[int],
    has_template: bool,
) -> list[MemberSpec]:
    """Return the ensemble for photos, the most useful member first, and then any that are named.

    Args:
        layers: The names of the backbone's shallow and deep layer.
        scales: Those at which photos may be read, ascending.
        has_template: Whether there are enough different photos for one.
    """
    shallow, deep = layers
    # A scale that shows every pixel is fine enough, and costs less than a finer one.
    fine = next((s for s in scales[:2] if s >= side_of(tiling.typical)), scales[:2][-1])
    finest = scales[-1] if settings.smallest_defect else fine
    coarse = max((scale for scale in scales if scale < fine), default=fine)
    members = [  # the fine scale takes most of the time, so the backbone stops early there
        MemberSpec(scale=finest, extractor=shallow, pooling=CONTRAST),
        MemberSpec(
            scale=fine, extractor=COLOUR, context="layout", density="gaussian", pooling=AREA
        ),
        MemberSpec(scale=coarse, extractor=deep),
    ]
    members = [member for member in members if has_template or member.extractor != COLOUR]
    plain = MemberSpec(scale=finest, extractor=shallow)
    return _with_named(members[: settings.members], plain, settings)


def whole_item_members(settings: Settings, shape: Shape) -> list[MemberSpec]:
    """Return a memory bank for rows or for each description of small images, and any named ones."""
    names = list(descriptors(shape))[: settings.members if shape[1:] else 1]
    members = [MemberSpec(extractor=name, context="flat", pooling=LOG) for name in names]
    return _with_named(members, members[0], settings)


def descriptors(shape: Shape) -> dict[str, dict[str, Any]]:
    """Return, by name, the kind and the fields of our extractors for rows or small images."""
    if len(shape) == 1:
        return {kind: {"kind": kind} for kind in ("standardised", "damped", "direction")}
    sides = [min(side, max(shape[1:])) for side in _DESCRIPTOR_SIDES]
    return {
        f"{name}-{side}": {"kind": kind, "side": side}
        for side in sides
        for name, kind in (("edges", "edge-histograms"), ("shades", "shades"))
    }


def _with_named(
    members: list[MemberSpec], like: MemberSpec, settings: Settings
) -> list[MemberSpec]:
    """Add a member `like` that one for each pair of the `extractors` and `densities` settings."""
    if not (settings.extractors or settings.densities):
        return members
    pairs = product(settings.extractors or [like.extractor], settings.densities or [like.density])
    named = [like.model_copy(update={"extractor": e, "density": d}) for e, d in pairs]
    for member in named:
        find_density(member.density)  # refuses an unknown name
    return list(dict.fromkeys(members + named))


def tiling_of(settings: Settings, stride: int, sizes: Sequence[Size]) -> tuple[Tiling, list[int]]:
    """Return how photos of these sizes are resized, and the scales to read them at, ascending."""
    heights, widths = zip(*sizes, strict=True)
    typical = (round(np.median(heights)), round(np.median(widths)))
    sides, side = list(map(side_of, sizes)), side_of(typical)
    scales = _scales(settings, side, min(typical), stride)
    held = (max(min(sides), side / _MAX_SIZE_RATIO), min(max(sides), side * _MAX_SIZE_RATIO))
    counts = Counter(sizes).values()
    are_cameras = len(counts) <= _MAX_CAMERAS and min(counts) >= _MIN_OF_A_CAMERA
    if are_cameras and not settings.smallest_defect:
        held = (side, side)  # each size is another camera's, and gets the same number of patches
    return Tiling(typical=typical, sides=held, finest=scales[-1], stride=stride), scales


def aligned_if_better(
    settings: Settings, tiling: Tiling, scales: list[int], photos: Iterable[np.ndarray]
) -> tuple[Tiling, list[int]]:
    """Align parts that lie anywhere, and give the part the patches that the background took."""
    alignment = Alignment.fit(tiling.read(pixels).batch() for pixels in photos)
    if alignment and not (settings.size or settings.smallest_defect):
        zoom = max(1, min(1 / alignment.share, side_of(tiling.typical) / scales[-1]))
        scales = [round(zoom * scale) for scale in scales]
    return tiling.model_copy(update={"alignment": alignment, "finest": scales[-1]}), scales


def _scales(settings: Settings, side: float, short: int, stride: int) -> list[int]:
    zoom = max(1, min(_ACROSS, short) * side / short / FINE_SCALE)
    sides = (side_of(settings.size),) if settings.size else (zoom * COARSE_SCALE, zoom * FINE_SCALE)
    scales = list(map(round, sides))
    if settings.smallest_defect is None:
        return scales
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
