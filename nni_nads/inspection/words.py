"""What the members look at, in words for someone who knows the parts and not the method."""

from ..extractors.colour import COLOUR
from ..extractors.extraction import InputSpec
from .ensemble import PatchEnsembleSpec
from .member import MemberSpec
from .reading import PhotoInput

_ALIGNED = (
    "Parts may lie anywhere and at any angle: each is turned to one pose, and the far background "
    "is ignored."
)
_BACKGROUND = (
    "The part keeps to one place on a plain background. Anything new there is flagged too, but its "
    "heat is dimmed."
)
_SLIGHT = 0.1  # a template with no more weight hardly counts
_DENSITIES = {
    "memory-bank": "the nearest good ones",
    "mixture": "a few dozen typical good ones",
    "gaussian": "the average good one",
}
_CONTEXTS = {
    "alone": "wherever those lay",
    "neighbours": "surroundings included",
    "position": "allowing for its place",
    "template": "allowing for what belongs at that place in such a photo",
    "layout": "allowing for a small slip, a shadow and what belongs at that place",
    "whole-image": "allowing for the photo's overall look",
}
_POOLINGS = {
    "peak": "the worst spot",
    "contrast": "the spot that stands out most",
    "area": "the worst area",
    "mean": "the whole photo",
}


def in_words(ensemble: PatchEnsembleSpec, spec: InputSpec) -> list[str]:
    """Return sentences on where the ensemble looks, and then one for each member."""
    if not isinstance(spec, PhotoInput):
        return [
            f"Each item's {member.extractor} features are compared with {_good(member)}."
            for member in ensemble.members
        ]
    has_background = bool(ensemble.heat and ensemble.heat.background)
    where = [_ALIGNED] * bool(spec.tiling.alignment) + [_BACKGROUND] * has_background
    return where + list(dict.fromkeys(_of_patches(member, spec) for member in ensemble.members))


def short_name(member: MemberSpec) -> str:
    """Name a member by its density and its features, as the settings do."""
    name = f"a {member.density.replace('-', ' ')} of {member.extractor} features"
    if not member.scale:
        return name
    return f"{name}, on the photo resized to the area of {member.scale}x{member.scale} pixels"


def _good(member: MemberSpec) -> str:
    return _DENSITIES.get(member.density, f"the good ones, by the density {member.density}")


def _of_patches(member: MemberSpec, spec: PhotoInput) -> str:
    if member.weight <= _SLIGHT:
        return "Colour has next to no weight, since the good photos share few spots or corners."
    if (layer := spec.extractors[member.extractor].layer) is None:
        aspect = "Colour" if member.extractor == COLOUR else member.extractor
    else:
        aspect = "Texture" if layer.depth < 0.7 else "Shape" if layer.depth < 0.9 else "Structure"
    return (
        f"{aspect}: each patch of {spec.tiling.patch_pixels(member.scale):.0f} pixels is compared "
        f"with {_good(member)}, {_CONTEXTS[member.context]}, and {_POOLINGS[member.pooling.kind]} "
        "counts."
    )
