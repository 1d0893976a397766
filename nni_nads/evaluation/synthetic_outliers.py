"""Outliers made from small images or rows, for whatever wants some and may not see real ones."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor


def synthetic_outliers(images: Tensor, generator: Generator) -> Tensor:
    """One for each uint8 image, of each kind in turn."""
    outliers = torch.empty_like(images)
    for k, kind in enumerate(_KINDS):
        if len(share := images[k :: len(_KINDS)]):
            outliers[k :: len(_KINDS)] = kind(share, generator)
    return outliers


def mixed_up(items: Tensor, others: Tensor, generator: Generator) -> Tensor:
    """Each image with a band, or each row with about a third of its numbers, from another item."""
    donors = others[torch.randint(len(others), (len(items),), generator=generator)]
    if items.ndim == 2:
        return torch.where(torch.rand(items.shape, generator=generator) < 1 / 3, donors, items)
    height, width = items.shape[2:]
    starts = 0.6 * torch.rand(len(items), 1, 1, 1, generator=generator)
    is_upright = torch.arange(len(items)).view(-1, 1, 1, 1) % 2 == 0
    across, down = torch.arange(width) / width, torch.arange(height)[:, None] / height
    places = torch.where(is_upright, across, down)
    return torch.where((starts <= places) & (places < starts + 0.4), donors.flip(2, 3), items)


def _noise(images: Tensor, generator: Generator) -> Tensor:
    return torch.randint(256, images.shape, generator=generator, dtype=torch.uint8)


def _blobs(images: Tensor, generator: Generator) -> Tensor:
    coarse = torch.randn(*images.shape[:2], 5, 5, generator=generator)
    smooth = F.interpolate(coarse, images.shape[2:], mode="bicubic")
    return (255 * torch.sigmoid(5 * smooth)).to(torch.uint8)


def _inverted(images: Tensor, generator: Generator) -> Tensor:
    return 255 - images


def _quarters_swapped(images: Tensor, generator: Generator) -> Tensor:
    return images.roll((images.shape[2] // 2, images.shape[3] // 2), (2, 3))


_KINDS = (_noise, _blobs, _inverted, _quarters_swapped)
