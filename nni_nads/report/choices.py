"""What the search chose, in pictures and in words."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..detection.spec import DetectorSpec
from ..detection.words import in_words
from ..search.distribution import ArchitectureDistribution
from .architecture import choice_bars, likeliest_cells, probability_map
from .pictures import data_url
from .plots import time_and_detection

_TRADE = (
    "What each member costs and adds, the cheapest first, on the machine that fitted it. Real "
    "defects may differ. For a faster detector, fit again with --latency."
)


class Chosen(NamedTuple):
    title: str
    members: list[str]
    figures: list[tuple[str, str]]  # each picture with its caption


def chosen(spec: DetectorSpec) -> Iterator[Chosen]:
    for name, part in spec.ensembles.items():
        probabilities = ArchitectureDistribution.from_json(part.distribution).probabilities
        if not part.flows:
            caption = (
                "How likely the search found each candidate, on average over the members. They "
                f"are: {'; '.join(map(str, part.members))}."
            )
            bars = [(data_url(choice_bars(probabilities)), caption)] if probabilities else []
            if spec.inspection and spec.inspection.trades:
                bars.append((data_url(time_and_detection(spec.inspection.trades)), _TRADE))
            yield Chosen(name, in_words(spec), bars)
        if not part.flows or not probabilities:
            continue
        counts = Counter(str(own) for flow in part.flows for own in flow.architecture.values())
        commonest = ", ".join(
            f"{own} ({n / counts.total():.0%})" for own, n in counts.most_common(3)
        )
        members = [f"{len(part.weights)} flows, whose commonest operations are {commonest}."]
        figures = {
            "How likely each operation is at each choice, from the image on the left towards the "
            "latents. Red is likelier than chance.": probability_map(probabilities),
            "The likeliest cells: the operation on each edge, with its probability.": (
                likeliest_cells(probabilities)
            ),
        }
        yield Chosen(name, members, [(data_url(own), text) for text, own in figures.items() if own])
