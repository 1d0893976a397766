"""What a photo should look like at each place, given all of it and the good photos.

A missing screw, a wire of the wrong colour or a wrong label is made of ordinary patches, so no
density of patches sees it. But the good photos span few ways to vary as a whole: a shift, a
variant, a level. This is probabilistic PCA over whole grids, and such a fault is what it leaves.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_GRIDS = 512  # that it is fitted to
_MAX_NUMBERS = 16_384  # of one of those; a grid of many channels is shrunk
_MAX_MODES = 96  # and at most half as many as there are grids, which it would otherwise store
_NOISE = 0.05  # as a share of a grid's squared distance from the mean; a weaker mode counts less
_FOLDS = 10


class Template(nn.Module):
    mean: Tensor  # (C, h, w)
    modes: Tensor  # (fewer, C * h * w), in float16

    def __init__(self, mean: Tensor, modes: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("modes", modes.half())
        self.folds: Folds | None = None  # which a stored one lacks

    @classmethod
    def fit(cls, grids: Tensor) -> Self:
        rows = (grids - (mean := grids.mean(0))).flatten(1)
        squares, axes = torch.linalg.eigh((rows @ rows.T).double())
        shrunk = axes * (squares + _NOISE * squares.mean() + 1e-9).rsqrt()
        return cls(mean, shrunk[:, -max(1, min(_MAX_MODES, len(rows) // 2)) :].T.float() @ rows)

    def forward(self, grid: Tensor, without: Sequence[int] = ()) -> Tensor:
        """The posterior mean of `grid`, as if it had never seen the groups `without`."""
        own = self.folds.without(without).to(grid.device) if self.folds and without else self
        rows, modes = (_resized(grid, own.mean.shape[1:]) - own.mean).flatten(1), own.modes.float()
        expected = own.mean + (rows @ modes.T @ modes).unflatten(1, own.mean.shape)
        return _resized(expected, grid.shape[2:])


class Folds:
    """Templates of the good photos, each fitted without some folds of their groups."""

    def __init__(self, grids: Iterable[tuple[int, Tensor]]) -> None:
        """Given pairs of a group and a grid `(1, C, h, w)`, of which the first sets the size."""
        small: list[Tensor] = []
        folds, self._fold_of = [], dict[int, int]()
        for group, grid in grids:
            small.append(_resized(grid, small[0].shape[2:] if small else _affordable(grid)))
            folds.append(self._fold_of.setdefault(group, len(self._fold_of) % _FOLDS))
        self._grids, self._folds = torch.cat(small), torch.tensor(folds)
        self._fitted: dict[frozenset[int], Template] = {}

    def template(self) -> Template:
        """Of all the photos. It can forget any of them."""
        template = Template.fit(self._grids)
        template.folds = self
        return template

    def unexplained(self) -> float:
        """The share of a typical new photo's variance that the template leaves."""
        shares = []
        for fold, group in {fold: group for group, fold in self._fold_of.items()}.items():
            grids = self._grids[self._folds == fold]
            left = (grids - self.without([group])(grids)).square().mean((1, 2, 3))
            shares.append(left / grids.var((2, 3), correction=0).mean(1).clamp_min(1e-12))
        return float(torch.cat(shares).median())

    def without(self, groups: Sequence[int]) -> Template:
        folds = frozenset(self._fold_of[own] for own in groups if own in self._fold_of)
        if folds not in self._fitted:
            is_barred = torch.isin(self._folds, torch.tensor(list(folds)))
            self._fitted[folds] = Template.fit(self._grids[~is_barred | is_barred.all()])
        return self._fitted[folds]


def _affordable(grid: Tensor) -> list[int]:
    zoom = min(1.0, math.sqrt(_MAX_NUMBERS / grid.numel()))
    return [max(1, int(zoom * side)) for side in grid.shape[2:]]


def _resized(grid: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(grid, size, mode="bilinear")
