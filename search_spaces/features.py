"""Search spaces over pretrained features, embeddings and tabular rows."""

from collections.abc import Sequence
from typing import Any

from nni.nas.nn.pytorch import ModelSpace

from nni_nads.flow import FeatureMapFlow, VectorFlow

from .choices import layer_choice


class FeatureMapSpace(FeatureMapFlow, ModelSpace):
    """The nine image operations, over a backbone's feature map."""

    def __init__(self, shape: Sequence[int], **sizes: Any) -> None:
        super().__init__(shape, choose=layer_choice, **sizes)


class VectorSpace(VectorFlow, ModelSpace):
    """Dense operations, over vectors."""

    def __init__(self, shape: Sequence[int], **sizes: Any) -> None:
        super().__init__(shape, choose=layer_choice, **sizes)
