"""Extractors turn items into grids of features: pixels, rows, descriptors, a backbone's layers."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from ..parts import find, restored
from .backbone import BackboneLayer, BackboneMap, BackboneVector
from .base import Extractor, Preview
from .colour import COLOUR, Colour
from .descriptors import Edges, Shades
from .frame import Frame
from .pixels import Pixels
from .rows import Damped, Direction, Rows, Standardised

__all__ = ["Extractor"]

_OURS = {
    "pixels": Pixels,
    "rows": Rows,
    "vector": BackboneVector,
    "map": BackboneMap,
    "backbone-layer": BackboneLayer,
    COLOUR: Colour,
    "edge-histograms": Edges,
    "shades": Shades,
    "standardised": Standardised,
    "damped": Damped,
    "direction": Direction,
    "frame": Frame,
}

StoredExtractor = Annotated[
    SerializeAsAny[Extractor], BeforeValidator(lambda stored: restored("extractor", stored, _OURS))
]


def find_extractor(kind: str) -> type[Extractor]:
    return find("extractor", kind, _OURS)


def planned_extractor(kind: str, preview: Preview, **fields: object) -> Extractor:
    return find_extractor(kind).plan(preview, **fields).model_copy(update={"kind": kind})
