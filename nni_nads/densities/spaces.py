"""Finding a search space by name, and building one of its flows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..flow import FeatureMapFlow, Flow, Glow, PlainGlow, VectorFlow
from ..flow.cell import chosen_by
from ..parts import find

# The flows beneath our own spaces, which a stored detector builds without importing NNI.
_FLOWS: dict[str, Callable[..., Flow]] = {
    "glow": Glow,
    "plain-glow": PlainGlow,
    "feature-map": FeatureMapFlow,
    "vector": VectorFlow,
}


def find_space(name: str) -> Callable[..., Any]:
    return find("space", name, {})


def build_flow(
    space: str, shape: Sequence[int], sizes: Mapping[str, Any], architecture: Mapping[str, Any]
) -> Flow:
    if space in _FLOWS:
        return _FLOWS[space](shape, **sizes, choose=chosen_by(architecture))
    return find_space(space)(shape, **sizes).freeze(dict(architecture))
