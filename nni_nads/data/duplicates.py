"""Finding photos of the same thing: another exposure, the next frame, a copy saved again."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

SIDE = 48  # of the grey thumbnails that are compared
_ALIKE, _ALIKE_IN_A_CROWD = 0.5, 0.95  # the correlation of their detail
_MIN_CAP, _MAX_SHARE = 6, 0.05
_NEIGHBOURS = 8
_SHIFTS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]


def near_duplicates(thumbnails: Tensor) -> list[int]:
    """A group number for each of the uint8 thumbnails `(n, 1, SIDE, SIDE)`.

    Parts in a fixture all look alike, and so may the photos of one product among several. A set
    of that size is no duplicate, and training must see some of it, so a group's size is capped.
    """
    count, detail = len(thumbnails), own_detail(thumbnails)
    links, cap = [], int(max(_MIN_CAP, _MAX_SHARE * count))
    for rows in torch.arange(count).split(512):
        shifted = (detail[rows].roll(shift, (1, 2)).flatten(1) for shift in _SHIFTS)
        alike = torch.stack([own @ detail.flatten(1).T for own in shifted]).amax(0)
        # The photos of a regular weave all correlate, and then only the closest are duplicates.
        is_crowded = (alike > _ALIKE).sum(1, keepdim=True) > 2 * cap
        least = torch.where(is_crowded, _ALIKE_IN_A_CROWD, _ALIKE)
        values, others = alike.topk(min(count, 1 + _NEIGHBOURS))
        for row, column in (values > least).nonzero().tolist():
            links.append((values[row, column].item(), int(rows[row]), int(others[row, column])))

    groups = DisjointSet(range(count))
    for _, first, second in sorted(links, reverse=True):
        if len(groups.subset(first) | groups.subset(second)) <= cap:
            groups.merge(first, second)
    return np.unique([groups[i] for i in range(count)], return_inverse=True)[1].tolist()


def own_detail(thumbnails: Tensor) -> Tensor:
    """Of unit length: what is left without the lighting, and without what all photos share."""

    def local_mean(x: Tensor, size: int) -> Tensor:
        return F.avg_pool2d(x, size, 1, size // 2, count_include_pad=False)

    detail = thumbnails.float() - local_mean(thumbnails.float(), 5)
    # Evened out, or the few strong edges would decide, which different parts have in common.
    detail = detail / (local_mean(detail.square(), 7).sqrt() + 0.1)
    detail = (detail - detail.mean(0))[:, 0]
    return detail / detail.norm(dim=(1, 2), keepdim=True).clamp_min(1e-6)
