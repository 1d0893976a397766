"""Teaching an inspection the good photos that came after its fit."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...detection.inspector import ODD, Inspector
from ...detection.patch_density import PatchDensity
from ...views.patches import Looks

_MOST, _FEWEST, _BUDGET = 256, 16, 8192  # patches a photo, and of all photos of one update


@torch.no_grad()
def correct(inspector: Inspector, photos: Iterable[Looks], count: int) -> None:
    """Remember, for each member, the patches of each of `count` photos that surprise it most.

    The inspector lets off the areas that these explain. No score can rise by that, so the
    false-alarm rate holds with the calibration as it is.
    """
    members, densities = inspector.spec.members, inspector.densities
    each = max(_FEWEST, min(_MOST, _BUDGET // count))
    centres: list[list[Tensor]] = [[own.get_buffer("centres")] for own in inspector.corrections]
    centres = centres or [[] for _ in members]
    for looks in photos:
        best = [(d.trend.new_zeros(0), d.trend[:0]) for d in densities]
        for tile, features in looks:
            for m, (member, density) in enumerate(zip(members, densities, strict=True)):
                if member.scale == tile.scale:
                    own = features[member.layer]
                    mean, deviation = inspector.usual[m, 0]
                    surprise = F.interpolate(density(own, tile)[None], own.shape[2:]).flatten()
                    surprise = (surprise - mean) / deviation
                    surprise = torch.cat([best[m][0], surprise])
                    patches = torch.cat([best[m][1], density.patches(own, tile)[0]])
                    top = surprise.topk(min(each, len(surprise))).indices
                    best[m] = (surprise[top], patches[top])
        for own_centres, (surprise, patches) in zip(centres, best, strict=True):
            own_centres.append(patches[: max(1, int((surprise > ODD).sum()))].half())

    inspector.corrections = nn.ModuleList()
    for member, density, own_centres in zip(members, densities, centres, strict=True):
        state = {name: getattr(density, name) for name in density.NAMES}
        state["centres"] = torch.cat(own_centres)
        state["owners"] = density.owners.new_full((len(state["centres"]),), -1)
        inspector.corrections.append(PatchDensity(member.context, state, density.flow))
