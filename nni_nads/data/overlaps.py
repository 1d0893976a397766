"""Finding photos that share a piece of one surface: crops of a scan, or the frames of a web."""

import torch
from torch import Tensor

from .duplicates import own_detail

SIDE = 64  # of the grey thumbnails that are compared
_ALIKE = 0.4  # the correlation of two photos' grain, where they overlap
_LEAST_SHARE = 0.15  # of their area; a smaller piece could match by chance
_PARTLY = (0.25, 0.65)  # photos that share more may be of like parts in a fixture
_PROBES, _NEARLY_ALL = 24, 0.85  # where fewer match, a design repeats, as it will in new photos
_MOST = 0.75  # of the others, so that some are always left
_BAND = 0.3  # cycles a pixel; finer grain does not survive a shift by half a pixel


def overlapped(thumbnails: Tensor) -> list[list[int]]:
    """For each of the uint8 thumbnails `(n, 1, SIDE, SIDE)`, which of them it overlaps.

    None does, unless nearly all overlap another in part.
    """
    spectra = torch.fft.rfft2(_grain(thumbnails), (2 * SIDE, 2 * SIDE))
    probes = torch.linspace(0, len(spectra) - 1, min(_PROBES, len(spectra))).long()
    shares = _shares(torch.stack([_shifts(spectra[k], spectra) for k in probes]))
    if ((shares > _PARTLY[0]) & (shares < _PARTLY[1])).any(1).float().mean() < _NEARLY_ALL:
        return [[] for _ in spectra]
    shifts, found = torch.stack([_shifts(own, spectra) for own in spectra]), []
    for own in shifts:
        # A corner is too small to match, but the way through a photo between the two finds it.
        between = _shares(own) > 0
        shares = _shares(own[between, None] + shifts[between]).sum(0)
        values, indices = (shares + len(own) * _shares(own)).topk(int(_MOST * len(own)))
        found.append(indices[values > 0].tolist())
    return found


def _grain(thumbnails: Tensor) -> Tensor:
    """Of unit length, and with all frequencies alike, or straight lines and weaves would match."""
    frequency = torch.hypot(torch.fft.fftfreq(SIDE)[:, None], torch.fft.rfftfreq(SIDE))
    phases = torch.fft.rfft2(own_detail(thumbnails)).sgn()
    grain = torch.fft.irfft2(phases * (-0.5 * (frequency / _BAND).square()).exp())
    return grain / grain.norm(dim=(1, 2), keepdim=True).clamp_min(1e-6)


def _shares(shifts: Tensor) -> Tensor:
    """The part of a photo's area that another shows too, at these shifts."""
    return (1 - shifts.abs()).clamp_min(0).prod(-1).nan_to_num()


def _shifts(spectrum: Tensor, others: Tensor) -> Tensor:
    """Of each of the others, down and across in a photo's sides. NaN where none matches."""
    shifts = torch.cartesian_prod(*[2 * torch.fft.fftfreq(2 * SIDE)] * 2)
    areas = _shares(shifts)
    by_chance = torch.where(areas < _LEAST_SHARE, torch.inf, areas.sqrt())
    found = []
    for some in others.split(16):
        products = torch.fft.irfft2(some * spectrum.conj()).flatten(1)
        strength, best = (products / by_chance).max(1)
        matches = strength / by_chance[best] > _ALIKE
        found.append(shifts[best].where(matches[:, None], torch.nan))
    return torch.cat(found)
