"""An ensemble of densities over descriptions of whole items: small images, or rows."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..scores import Evidence
from ..views.descriptions import OF_IMAGES, OF_ROWS
from ..views.optics import Span, Tile
from .ensemble import WORST
from .patch_density import PatchDensity
from .spec import WholeMember, WholeSpec
from .storage import under

_ONE_PATCH = Tile(1, Span(range(1), range(1), 1), Span(range(1), range(1), 1))


def described(examples: Tensor, member: WholeMember, columns: Tensor) -> Tensor:
    """`columns` holds the centre and the spread of each number of a row."""
    if member.description in OF_ROWS:
        return OF_ROWS[member.description]((examples - columns[0]) / columns[1], member.scale)
    vectors = OF_IMAGES[member.description](examples, member.scale)
    return vectors * vectors.shape[1] ** 0.5


def log_surprise(density: PatchDensity, vectors: Tensor) -> Tensor:
    """The logarithm, since a few items lie very far from all others."""
    surprise = density(vectors[..., None, None], _ONE_PATCH)[:, 0, 0]
    return surprise.nan_to_num(WORST, WORST).log1p()


class WholeEnsemble(nn.Module):
    columns: Tensor  # see `described`; empty for images
    usual: Tensor  # (2, members): the mean and the deviation of normal items' log surprise

    def __init__(
        self, spec: WholeSpec, densities: Sequence[PatchDensity], columns: Tensor, usual: Tensor
    ) -> None:
        super().__init__()
        self.spec, self.densities = spec, list(densities)
        self.members = nn.ModuleList(densities)
        self.register_buffer("columns", columns)
        self.register_buffer("usual", usual)

    @classmethod
    def restore(cls, spec: WholeSpec, tensors: Mapping[str, Tensor]) -> "WholeEnsemble":
        states = [under(f"members.{i}.", tensors) for i in range(len(spec.members))]
        densities = [PatchDensity("alone", state) for state in states]
        return cls(spec, densities, tensors["columns"], tensors["usual"])

    def surprises(self, examples: Tensor) -> Tensor:
        """Of shape (batch, members)."""
        examples = examples.to(self.usual.device)
        pairs = zip(self.spec.members, self.densities, strict=True)
        own = [log_surprise(density, described(examples, m, self.columns)) for m, density in pairs]
        return torch.stack(own, dim=1)

    def forward(self, examples: Tensor) -> Evidence:
        deviations = ((self.surprises(examples) - self.usual[0]) / self.usual[1]).double()
        mean = deviations.mean(1)
        return Evidence(
            log_likelihoods=-deviations,
            statistics=deviations[..., None, None],
            surprise=mean[:, None, None],
            peak=mean,
            weights=deviations.new_full((len(self.densities),), 1 / len(self.densities)),
            dimensions=1,
        )
