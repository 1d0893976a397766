"""What a detector looks at, for someone who knows the parts and not the method."""

from ..extractors.colour import COLOUR
from .spec import DetectorSpec, MemberSpec

_ALIGNED = (
    "Parts may lie anywhere and at any angle: each is turned to one pose, and the far background "
    "is ignored."
)
_BACKGROUND = (
    "The part keeps to one place on a plain background. Anything new there is flagged too, but its "
    "heat is dimmed."
)
_SLIGHT = 0.1  # a weight, of which a template of colours alone has its own
_DENSITIES = {
    "memory-bank": "the nearest good ones",
    "mixture": "a few dozen typical good ones",
    "gaussian": "the average good one",
}
_CONTEXTS = {
    "alone": "wherever that lay",
    "neighbours": "surroundings included",
    "position": "allowing for its place",
    "template": "allowing for what belongs at that place in such a photo",
    "whole-image": "allowing for the photo's overall look",
}
_POOLINGS = {
    "peak": "the worst spot",
    "contrast": "the spot that stands out most",
    "area": "the worst area",
    "mean": "the whole photo",
}


def in_words(spec: DetectorSpec) -> list[str]:
    """Sentences, of the members that were searched for defects."""
    members = [m for own in spec.ensembles.values() if not own.flows for m in own.members]
    is_aligned = spec.input.tiling is not None and spec.input.tiling.alignment is not None
    has_background = any(own.background for own in spec.ensembles.values())
    where = [_ALIGNED] * is_aligned + [_BACKGROUND] * has_background
    return where + list(dict.fromkeys(_of_member(m, spec) for m in members))


def _of_member(member: MemberSpec, spec: DetectorSpec) -> str:
    good = _DENSITIES.get(member.density, f"the good ones, by the density {member.density}")
    if spec.input.tiling is None:
        return f"Each item, as {member.extractor}, is held against {good}."
    if member.weight <= _SLIGHT:
        return "Colour has next to no say, since the good photos share few spots or corners."
    return (
        f"{_aspect(member.extractor, spec)}: each patch of "
        f"{spec.input.tiling.patch_pixels(member.scale):.0f} pixels is held against {good}, "
        f"{_CONTEXTS[member.context]}, and {_POOLINGS[member.pooling]} counts."
    )


def _aspect(extractor: str, spec: DetectorSpec) -> str:
    if (layer := spec.input.extractors[extractor].layer) is None:
        return "Colour" if extractor == COLOUR else extractor
    return "Texture" if layer.depth < 0.7 else "Shape" if layer.depth < 0.9 else "Structure"
