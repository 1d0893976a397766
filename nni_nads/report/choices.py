"""What the search chose, in pictures and in words."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..detection.spec import DetectorSpec, EnsembleSpec, InspectionSpec, WholeSpec
from ..search.distribution import ArchitectureDistribution
from .architecture import choice_bars, likeliest_cells, probability_map
from .pictures import data_url

_WORDS = {
    "alone": "each patch by itself",
    "neighbours": "each patch with its neighbours",
    "position": "each patch, less what is usual at its place,",
    "whole-image": "each patch, less the photo's mean,",
    "memory": "remembered good ones",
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
    for name, part in spec.parts.items():
        probabilities = ArchitectureDistribution.from_json(part.distribution).probabilities
        if not probabilities:
            continue
        if not isinstance(part, EnsembleSpec):
            likeliest = ArchitectureDistribution.from_json(part.distribution).mode
            caption = (
                "How likely the search found each candidate. Its favourites: "
                f"{', '.join(f'{label} {value}' for label, value in likeliest.items())}. Members "
                "follow it only as far as that finds more than the plain choices do."
            )
            yield Chosen(name, _in_words(part), [(data_url(choice_bars(probabilities)), caption)])
            continue
        counts = Counter(str(own) for member in part.architectures for own in member.values())
        usual = ", ".join(f"{own} ({n / counts.total():.0%})" for own, n in counts.most_common(3))
        members = [f"{len(part.weights)} flows, whose commonest operations are {usual}."]
        figures = {
            "How likely each operation is at each choice, from the image on the left towards the "
            "latents. Brighter is likelier.": probability_map(probabilities),
            "Each level's likeliest cell: the operation on each edge, with its mean probability.": (
                likeliest_cells(probabilities)
            ),
        }
        yield Chosen(name, members, [(data_url(own), text) for text, own in figures.items() if own])


def _in_words(part: InspectionSpec | WholeSpec) -> list[str]:
    if isinstance(part, WholeSpec):
        return [f"{own}: compares each item with {_WORDS[own.base]}." for own in part.members]
    return [
        f"{own}: sees patches of {part.optics.pixels_a_position(own.scale):.0f} pixels, compares "
        f"{_WORDS[own.context]} with {_WORDS[own.base]}, and judges by {_WORDS[own.pooling]}."
        for own in part.members
    ]
