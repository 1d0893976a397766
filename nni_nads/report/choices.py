"""What the search chose, in pictures and in words."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..detection.spec import DetectorSpec, MemberSpec
from ..search.distribution import ArchitectureDistribution
from .architecture import choice_bars, likeliest_cells, probability_map
from .pictures import data_url

_WORDS = {
    "alone": "each patch by itself",
    "neighbours": "each patch with its neighbours",
    "position": "each patch, less the mean at its place,",
    "whole-image": "each patch, less the photo's mean,",
    "memory-bank": "the nearest good one",
    "mixture": "a few dozen typical good ones",
    "gaussian": "the mean of the good ones",
    "peak": "the hottest spot",
    "area": "the hottest area",
    "mean": "the whole photo",
}


class Chosen(NamedTuple):
    title: str
    members: list[str]
    figures: list[tuple[str, str]]  # each picture with its caption


def chosen(spec: DetectorSpec) -> Iterator[Chosen]:
    for name, part in spec.ensembles.items():
        probabilities = ArchitectureDistribution.from_json(part.distribution).probabilities
        if not part.flows:
            members = [_in_words(member, spec) for member in part.members]
            likeliest = ArchitectureDistribution.from_json(part.distribution).mode
            caption = (
                "How likely the search found each candidate. Its favourites: "
                f"{', '.join(f'{label} {value}' for label, value in likeliest.items())}. Members "
                "follow it only as far as that finds more than the default choices do."
            )
            yield Chosen(
                name,
                members,
                [(data_url(choice_bars(probabilities)), caption)] if probabilities else [],
            )
        if not part.flows or not probabilities:
            continue
        counts = Counter(str(own) for flow in part.flows for own in flow.architecture.values())
        commonest = ", ".join(
            f"{own} ({n / counts.total():.0%})" for own, n in counts.most_common(3)
        )
        members = [f"{len(part.weights)} flows, whose commonest operations are {commonest}."]
        figures = {
            "How likely each operation is at each choice, from the image on the left towards the "
            "latents. Brighter is likelier.": probability_map(probabilities),
            "Each level's likeliest cell: the operation on each edge, with its mean probability.": (
                likeliest_cells(probabilities)
            ),
        }
        yield Chosen(name, members, [(data_url(own), text) for text, own in figures.items() if own])


def _in_words(member: MemberSpec, spec: DetectorSpec) -> str:
    good = _WORDS.get(member.density, f"the good ones, by the density {member.density}")
    if spec.input.tiling is None:
        return f"{member}: compares each item with {good}."
    pixels = spec.input.tiling.patch_pixels(member.scale)
    return (
        f"{member}: sees patches of {pixels:.0f} pixels, compares "
        f"{_WORDS[member.context]} with {good}, and judges by {_WORDS[member.pooling]}."
    )
