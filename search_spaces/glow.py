"""The search spaces over pixels."""

from collections.abc import Sequence
from typing import Any

from nni.mutable import Categorical
from nni.nas.nn.pytorch import LayerChoice, ModelSpace, Repeat
from torch import Tensor, nn

from nni_nads.flow import AdaptiveGlow, Glow, PlainGlow
from nni_nads.flow.cell import Candidates, Choose

from .choices import layer_choice

# Where a search of the adaptive space starts: at Glow's network of three convolutions, with the
# bound and the context that did best on CIFAR-10 and Fashion-MNIST. Heavier cells seldom earn
# their time, and weights that are shared among very different cells suit none of them.
_FAVOURED = {
    "scale": "tanh",
    "context": "masked_conv",
    "edge02": "identity",
    "edge12": "zero",
    "edge03": "zero",
    "edge13": "zero",
    "edge23": "conv_1x1",
}
_ODDS = 20  # of a favoured candidate against any one other
_BITS = 0.02  # a dimension; a pixel map that fits so much worse untrained is 1/e as likely


class GlowSpace(Glow, ModelSpace):
    """The paper's search space: a `Glow` whose every cell edge chooses among nine operations.

    Args:
        shape: The (channels, height, width) of an image, whose values lie in [0, 1].
        depth: The number of steps in a level, or an `nni.choice` of such numbers.
        width: The number of hidden channels in a cell, or an `nni.choice` of such numbers. An
            architecture names the chosen width as a string.
        **options: `levels`, `operations`, `couplings` and the rest, as for `nni_nads.flow.Glow`.

    Example:
        >>> import torch
        >>> space = GlowSpace((1, 28, 28), levels=2, depth=4, width=32)
        >>> len(space.simplify())  # 2 levels of 4 cells, with 5 edges each
        40
        >>> flow = space.freeze(dict.fromkeys(space.simplify(), "sep_conv_3x3"))
        >>> flow(torch.rand(3, 1, 28, 28)).shape  # log-likelihoods
        torch.Size([3])
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        depth: int | Categorical[int] = 4,
        width: int | Categorical[int] = 32,
        **options: Any,
    ) -> None:
        deepest = max(depth.values) if isinstance(depth, Categorical) else depth
        super().__init__(shape, depth=deepest, width=width, choose=self._choose, **options)
        levels: list[Any] = list(self.levels)
        for level in levels if isinstance(depth, Categorical) else ():
            level.steps = Repeat(list(level.steps), depth)
        self.accelerate()

    def _choose(self, label: str, candidates: Candidates) -> nn.Module:
        return layer_choice(label, candidates)

    def coupling_network(self, channels: int, width: Any, label: str, choose: Choose) -> nn.Module:
        build = super().coupling_network
        if not isinstance(width, Categorical):
            return build(channels, width, label, choose)
        networks = {str(each): build(channels, each, label, choose) for each in width.values}
        return LayerChoice(networks, label=width.label)


class AdaptiveGlowSpace(GlowSpace, AdaptiveGlow):
    """The default space over pixels: the paper's cell, and the choices of `AdaptiveGlow`.

    Its choices carry weights, as NNI's `LayerChoice` allows, so NADS starts near Glow's own cell.
    `initialize` weighs the pixel maps by how well each fits the data before any training.

    Args:
        shape: The (channels, height, width) of an image, whose values lie in [0, 1].
        **options: The arguments of `GlowSpace` and of `nni_nads.flow.AdaptiveGlow`.

    Example:
        >>> space = AdaptiveGlowSpace((1, 28, 28))
        >>> space.simplify()["pixels"].values
        ['soft_logit', 'equalisation', 'logit']
    """

    def __init__(self, shape: Sequence[int], **options: Any) -> None:
        super().__init__(shape=shape, **options)

    def _choose(self, label: str, candidates: Candidates) -> nn.Module:
        favoured = _FAVOURED.get(label.rpartition("_")[2])
        return layer_choice(label, candidates, [_ODDS if k == favoured else 1 for k in candidates])

    def _weigh(self, choice: Any, bits: Tensor) -> None:
        # Shared steps adapt to whichever maps they are given, and so cannot tell them apart.
        choice.choice.weights = (-bits / _BITS).softmax(0).tolist()


class PlainGlowSpace(PlainGlow, ModelSpace):
    """A space with no choices, whose one architecture is Glow as published. It is a baseline.

    Args:
        shape: The (channels, height, width) of an image, whose values lie in [0, 1].
        **sizes: `levels`, `depth` and `width`, as for `nni_nads.flow.Glow`.

    Example:
        >>> PlainGlowSpace((1, 28, 28)).simplify()
        {}
    """

    def __init__(self, shape: Sequence[int], **sizes: Any) -> None:
        super().__init__(shape, choose=layer_choice, **sizes)
