"""The base classes of the entry points `nni_nads.views`, which stored detectors may name."""

from .extractors import Extractor


class MapView(Extractor):
    """An extractor that gives a grid."""


class VectorView(Extractor):
    """An extractor that gives a vector."""
