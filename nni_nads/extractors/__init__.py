"""Extractors turn items into grids of features: pixels, rows, descriptors, a backbone's layers."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from ..parts import find, restored
from .backbone import BackboneLayer, BackboneMap, BackboneVector
from .base import Extractor, Preview
from .descriptors import Edges, Shades
from .frame import Frame
from .pixels import Pixels
from .rows import Damped, Rows, Standardised

__all__ = ["Extractor"]

_OURS = {
    "pixels": Pixels,
    "rows": Rows,
    "vector": BackboneVector,
    "map": BackboneMap,
    "backbone-layer": BackboneLayer,
    "edge-histograms": Edges,
    "shades": Shades,
    "standardised": Standardised,
    "damped": Damped,
    "frame": Frame,
}

StoredExtractor = Annotated[
    SerializeAsAny[Extractor], BeforeValidator(lambda stored: restored("extractor", stored, _OURS))
]


def find_extractor(kind: str) -> type[Extractor]:
    return find("extractor", kind, _OURS)


def planned_extractor(kind: str, preview: Preview, **fields: object) -> Extractor:
    return find_extractor(kind).plan(preview, **fields).model_copy(update={"kind": kind})
