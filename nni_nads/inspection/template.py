"""What a photo should look like at each place, given all of it and the good photos.

A missing screw, a wire of the wrong colour or a wrong label is made of ordinary patches, so no
density of patches sees it. But the good photos span few ways to vary as a whole: a variant, a
level, a shadow. This is probabilistic PCA over registered grids, which leaves such a fault over.
Each kind of product has its own, or a texture's noise would take the modes that a rigid part needs.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .registration import moved, registered, solver_of

MAX_GRIDS = 512  # of each kind, that it is fitted to
_MAX_MODES = 96  # and at most half as many as there are grids, which it would otherwise store
_NOISE = 0.05  # as a share of a grid's squared distance from the mean; a weaker mode counts less
# The most that each step of registration may turn or zoom, and shift: in all 5 degrees, and 6%.
_LIMITS = torch.tensor([0.04, 0.03, 0.02, 0.02, 0.01])[:, None] * torch.tensor([0.75, 0.75, 1])
_WAVES, _WAVE = 4, 7  # the light may change by so many cosines an axis, one for so many positions
_FOLDS = 10


class Template(nn.Module):
    """Predicts a photo's whole grid of features from the main ways in which good photos vary."""

    mean: Tensor  # (kinds, C, h, w)
    modes: Tensor  # (kinds, fewer, C * h * w), in float16
    solvers: Tensor | None  # (kinds, C * h * w, 6); up to format 5, photos are taken as they lie
    limits: Tensor  # (steps, 3)

    def __init__(self, mean: Tensor, modes: Tensor, **registration: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("modes", modes.half())
        for name in ("solvers", "limits"):
            self.register_buffer(name, registration.get(name))
        self.folds: Folds | None = None  # which a stored one lacks

    @classmethod
    def fit(cls, kinds: Sequence[Tensor]) -> Self:
        """Fit a mean and modes to the grids `(photos, C, h, w)` of each kind."""
        means, modes, solvers = zip(*map(_of_kind, kinds), strict=True)
        registration = {"solvers": torch.stack(solvers), "limits": _LIMITS.clone()}
        return cls(torch.stack(means), pad_sequence(list(modes), True), **registration)

    def forward(self, grid: Tensor, without: Sequence[int] = ()) -> Tensor:
        """Return the posterior mean of `grid` under the kind that explains it best.

        It is found as if the groups `without` had never been seen.
        """
        fitted = self.folds.without(without).to(grid.device) if self.folds and without else self
        small = _resized(grid, fitted.mean.shape[2:])
        left = torch.stack([fitted.left_by(kind, small) for kind in range(len(fitted.mean))])
        best = left.square().sum((2, 3, 4), keepdim=True).argmin(0, keepdim=True)
        left = left.gather(0, best.expand_as(left[:1]))[0]
        return _resized(small - left, grid.shape[2:])

    def left_by(self, kind: int, grids: Tensor) -> Tensor:
        """Return what one kind's modes leave of the grids, at the places where that lies."""
        excess, slip, modes = grids - self.mean[kind], None, self.modes[kind].float()
        if self.solvers is not None:
            excess, slip = registered(grids, self.mean[kind], self.solvers[kind], self.limits)
        left = excess - (excess.flatten(1) @ modes.T @ modes).view_as(excess)
        return left if slip is None else moved(left, -slip, "zeros")


class Folds:
    """Templates of the good photos, each fitted without some folds of their groups."""

    def __init__(self, grids: Iterable[tuple[int, int, Tensor]], shape: Sequence[int]) -> None:
        """Take each photo's kind, group and grid `(1, C, h, w)`, which typically has `shape`."""
        small, labels, self._fold_of = [], [], dict[int, int]()
        for kind, group, grid in grids:
            small.append(_resized(grid, shape[1:]))
            labels.append((kind, self._fold_of.setdefault(group, len(self._fold_of) % _FOLDS)))
        self._grids, (self._kinds, self._folds) = torch.cat(small), torch.tensor(labels).T
        self._fitted: dict[frozenset[int], Template] = {}

    def template(self) -> Template:
        """Return the template of all the photos, which can forget any of them."""
        template = self._fit(frozenset())
        template.folds = self
        return template

    def unexplained(self) -> tuple[float, float]:
        """Return the shares of a new photo's variance and corners that a template leaves over.

        Any modes explain shading and streaks, which may be most of a texture's variance.
        """
        variance, corners = [], []
        for fold, group in {fold: group for group, fold in self._fold_of.items()}.items():
            grids = self._grids[self._folds == fold]
            left = grids - self.without([group])(grids)
            variance.append(_share(left, grids - grids.mean((2, 3), keepdim=True)))
            corners.append(_share(*(x.diff(dim=2).diff(dim=3) for x in (left, grids))))
        return float(torch.cat(variance).median()), float(torch.cat(corners).median())

    def without(self, groups: Sequence[int]) -> Template:
        folds = frozenset(self._fold_of[group] for group in groups if group in self._fold_of)
        if folds not in self._fitted:
            self._fitted[folds] = self._fit(folds)
        return self._fitted[folds]

    def _fit(self, barred: frozenset[int]) -> Template:
        is_kept = ~torch.isin(self._folds, torch.tensor(list(barred)))
        kinds = self._kinds.where(is_kept | ~is_kept.any(), -1)
        return Template.fit([self._grids[kinds == k] for k in kinds.unique() if k >= 0])


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return part.square().sum((1, 2, 3)) / whole.square().sum((1, 2, 3)).clamp_min(1e-9)


def _of_kind(grids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean of the registered grids, their modes, and the solver of slips."""
    excess = grids - (mean := grids.mean(0))
    for _ in range(2):  # the first mean is blurred by the photos' slips
        solver = solver_of(mean, _nuisances(mean), excess.square().mean())
        excess, _ = registered(grids, mean, solver, _LIMITS)
        mean, excess = mean + excess.mean(0), excess - excess.mean(0)
    rows, nuisances = excess.flatten(1), _nuisances(mean)
    return mean, torch.cat([nuisances, _modes(rows - rows @ nuisances.T @ nuisances)]), solver


def _nuisances(mean: Tensor) -> Tensor:
    """Return orthonormal rows that span the `mean` grid under a change of light or focus.

    Undoing a zoom or a shift leaves edges a little sharper or softer, as a change of focus does.
    """
    down, across = (
        (
            torch.arange(min(_WAVES, n // _WAVE))[:, None] * math.pi * (torch.arange(n) + 0.5) / n
        ).cos()
        for n in mean.shape[1:]
    )
    lit = torch.einsum("ah,bw,chw->chwab", down, across, mean).flatten(3).flatten(0, 2)
    curvatures = [
        mean.diff(n=2, dim=k, prepend=mean.narrow(k, 0, 1), append=mean.narrow(k, -1, 1))
        for k in (1, 2)
    ]
    axes, lengths = torch.linalg.qr(torch.cat([lit, torch.stack(curvatures).flatten(1).T], 1))
    return axes.T[lengths.diagonal().abs() > 1e-4]  # a flat mean has no edge to soften


def _modes(rows: Tensor) -> Tensor:
    squares, axes = torch.linalg.eigh((rows @ rows.T).double())
    shrunk = axes * (squares + _NOISE * squares.mean() + 1e-9).rsqrt()
    return shrunk[:, -max(1, min(_MAX_MODES, len(rows) // 2)) :].T.float() @ rows


def _resized(grid: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(grid, size, mode="bilinear")
