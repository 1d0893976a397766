"""What known defects teach a member: a patch counts for more if it resembles one of theirs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..densities.base import Density, patches_of

REMEMBERED = 8  # patches of each known defect
_GAIN = 1.5  # more gains little on defects of the known kinds, and costs those of others
_ALLOWED = 0.7  # of the distance to a known defect's patch, since those are few and lie far apart
_SHOWN = 0.5  # the share of a photo's heat from which a patch counts as showing its defect
_SAME, _AWAY = 1e-3, 1e3  # a squared distance, as a share of the squared length; a shift


def to_remember(tiles: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The oddest patches of a defect's photo, given each tile's heat and patches, the oddest first.

    Each tile that shows the defect gives at least one, by which `raised` knows that tile again.
    """
    heat, patches = (torch.cat(column) for column in zip(*tiles, strict=True))
    is_shown = heat >= _SHOWN * heat.max()
    leads = torch.cat([own == own[0] for own, _ in tiles]) & is_shown
    order = (heat + leads * heat.max()).argsort(descending=True)
    return patches[order[torch.arange(REMEMBERED) % is_shown.sum().item()]]


def raised(nll: Tensor, density: Density, grid: Tensor, rejected: Tensor) -> Tensor:
    """By a multiple of how much better a `rejected` patch explains a patch than good ones do.

    It lowers none, since defects of a new kind resemble neither. A known defect is not held against
    itself, so its score says how others like it will fare.
    """
    patches, known = patches_of(grid).flatten(0, 1), rejected.float()
    lengths = known.square().sum(2)
    gaps = lengths + (patches.square().sum(1) - 2 * known @ patches.T).amin(2)
    is_itself = (gaps < _SAME * lengths).any(1)
    about = density.nll_about(grid, (known + _AWAY * is_itself[:, None, None]).flatten(0, 1))
    return nll + _GAIN * (nll - _ALLOWED * about).relu()
