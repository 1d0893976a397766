"""What a flow looks at: pixels, rows, or a backbone's vector or map."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from ..parts import find, restored
from .base import MapView, Scene, VectorView, View
from .features import BackboneMap, BackboneVector
from .pixels import Pixels
from .rows import Rows

__all__ = ["MapView", "VectorView", "View"]

_OURS = {"pixels": Pixels, "rows": Rows, "vector": BackboneVector, "map": BackboneMap}

StoredView = Annotated[
    SerializeAsAny[View], BeforeValidator(lambda stored: restored("view", stored, _OURS))
]


def find_view(kind: str) -> type[View]:
    return find("view", kind, _OURS)


def planned_view(kind: str, scene: Scene) -> View:
    return find_view(kind).plan(scene).model_copy(update={"kind": kind})
