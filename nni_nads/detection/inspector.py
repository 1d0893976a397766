"""An ensemble of patch densities that differ in where and how they look, and its joined maps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..scores import Evidence
from ..views.optics import Size, Tile
from ..views.patches import Looks
from .ensemble import WORST
from .patch_density import PatchDensity, box_mean
from .spaces import build_flow
from .spec import InspectionSpec, MemberSpec
from .storage import under

ODD = 2.0  # deviations; a patch under that needs no correcting
_REACH = 3  # positions, around each, that make its area
_EXPLAINED, _UNEXPLAINED = 0.3, 0.7  # the shares of an area's surprise that corrections leave
_GLARING = 6  # times what is faint
_COLDEST = 50.0  # deviations under the usual, whose exponential float32 still holds

# What is made of a member's map, (batch, h, w), before the hottest positions give the score.
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "peak": lambda x: x,
    "area": box_mean,
    "mean": lambda x: x.mean((1, 2), keepdim=True).expand_as(x),
}


def surprise_maps(
    members: Sequence[MemberSpec],
    densities: Sequence[nn.Module],
    looks: Looks,
    without: Sequence[int] = (),
) -> tuple[list[Tensor], Tensor]:
    """Each member's map of a photo, stitched from its tiles; and the first one's mean feature."""
    seen: list[list[tuple[Tile, Tensor]]] = [[] for _ in members]
    means = []
    for tile, features in looks:
        for member, density, own in zip(members, densities, seen, strict=True):
            if member.scale == tile.scale:
                own.append((tile, density(features[member.layer], tile, without)))
        if members[0].scale == tile.scale:
            means.append(features[members[0].layer].mean((2, 3)))
    return [stitched(own) for own in seen], torch.stack(means).mean(0)


def stitched(tiles: Sequence[tuple[Tile, Tensor]]) -> Tensor:
    bands = defaultdict(list)
    for (_, rows, columns), surprise in tiles:
        bands[rows.kept.start].append(surprise[:, rows.kept_of_seen, columns.kept_of_seen])
    return bounded(torch.cat([torch.cat(band, dim=2) for band in bands.values()], dim=1))


def bounded(surprise: Tensor) -> Tensor:
    return surprise.nan_to_num(WORST).clamp_max(WORST)


def usual_of(maps: Sequence[Tensor], pooling: str) -> Tensor:
    """The mean and the deviation of normal photos' maps: as they are, and pooled. Shape (2, 2)."""
    rows = []
    for pool in (POOLINGS["peak"], POOLINGS[pooling]):
        std, mean = torch.std_mean(torch.cat([pool(own).flatten() for own in maps]), correction=0)
        rows.append(torch.stack([mean, std.clamp_min(1e-4 * (1 + mean.abs()))]))
    return torch.stack(rows)


def pooled(surprise: Tensor, pooling: str, usual: Tensor) -> Tensor:
    return (POOLINGS[pooling](surprise) - usual[1, 0]) / usual[1, 1]


def joined_peak(maps: Sequence[Tensor], scales: Sequence[int], hottest: int) -> Tensor:
    """The members' pooled maps as one score.

    Those of one scale are averaged first, so that what only one member finds odd fades. Scales
    are joined after their peaks are taken: a small defect shows on the fine grid alone.
    """
    peaks = []
    for scale in dict.fromkeys(scales):
        own = [x for x, its in zip(maps, scales, strict=True) if its == scale]
        total = torch.stack(own).sum(0).flatten(1)
        peaks.append(total.topk(min(hottest, total.shape[1])).values.mean(1))
    return torch.stack(peaks).sum(0) / len(maps)


class Inspector(nn.Module):
    usual: Tensor  # (members, 2, 2); see `usual_of`

    def __init__(
        self, spec: InspectionSpec, densities: Sequence[PatchDensity], usual: Tensor
    ) -> None:
        super().__init__()
        self.spec, self.densities = spec, list(densities)
        self.members = nn.ModuleList(densities)
        # For each member, a density about the patches of good photos that came after fitting.
        self.corrections = nn.ModuleList()
        self.register_buffer("usual", usual)
        self.requires_grad_(False).eval()

    @classmethod
    def restore(cls, spec: InspectionSpec, tensors: Mapping[str, Tensor]) -> "Inspector":
        states = [under(f"members.{i}.", tensors) for i in range(len(spec.members))]
        self = cls(spec, list(map(restored_density, spec.members, states)), tensors["usual"])
        for i, member in enumerate(spec.members):
            if state := under(f"corrections.{i}.", tensors):
                self.corrections.append(restored_density(member, state))
        return self

    @property
    def lookers(self) -> list[tuple[MemberSpec, nn.Module]]:
        """All densities, each with its member: their own, and then their corrections."""
        densities = [*self.densities, *self.corrections]
        return list(zip(2 * self.spec.members, densities, strict=False))

    def forward(self, looks: Looks, without: Sequence[int] = ()) -> tuple[Evidence, Tensor]:
        """The evidence, and the embedding by which the nearest normal photos are found."""
        members, densities = zip(*self.lookers, strict=True)
        maps, embedding = surprise_maps(members, densities, looks, without)
        return self.judged(maps), embedding

    def judged(self, maps: Sequence[Tensor]) -> Evidence:
        """Given the map of each of the `lookers`."""
        count = len(self.densities)
        evidence = self.evidence(maps[:count])
        if self.corrections:
            # Only what cannot rise by them takes part, so that its calibration still holds.
            lower = self.evidence(
                [self._corrected(m, maps[m], maps[count + m]) for m in range(count)]
            )
            evidence = evidence._replace(surprise=lower.surprise, peak=lower.peak)
        return evidence

    def _corrected(self, m: int, surprise: Tensor, by_correction: Tensor) -> Tensor:
        """A few photos cover a mark less closely than the fit's cover the rest. So where they
        explain most of a hot area, all of it is let off. It stays a little odd all the same, or a
        correction would dull the member to everything.
        """
        floor = self.usual[m, 0, 0] + ODD * self.usual[m, 0, 1]
        before, after = (surprise - floor).relu(), (surprise.minimum(by_correction) - floor).relu()

        def nearby(x: Tensor) -> Tensor:
            return F.avg_pool2d(x, 2 * _REACH + 1, 1, _REACH)

        left = nearby(before * after) / nearby(before * before).clamp_min(1e-12)
        kept = ((left - _EXPLAINED) / (_UNEXPLAINED - _EXPLAINED)).clamp(0, 1)
        return surprise.minimum(floor + kept * after)

    def evidence(self, maps: Sequence[Tensor]) -> Evidence:
        """Likelihoods of different features do not compare, so all are in deviations."""
        members, usual = self.spec.members, self.usual
        heats = [(x - usual[m, 0, 0]) / usual[m, 0, 1] for m, x in enumerate(maps)]
        ready = [pooled(x, members[m].pooling, usual[m]) for m, x in enumerate(maps)]
        means = torch.stack([heat.mean((1, 2)) for heat in heats], dim=1).double()
        maxima = torch.stack([heat.amax((1, 2)) for heat in heats], dim=1).double()
        finest = heats[max(range(len(members)), key=lambda m: members[m].scale)].shape[1:]
        heat = torch.stack([on_grid(own, (finest[0], finest[1])) for own in heats]).mean(0)
        if self.spec.surround:
            heat = _with_surround(heat, self.spec)
        return Evidence(
            log_likelihoods=-means,
            statistics=torch.stack([means, maxima], dim=2)[..., None],
            surprise=on_grid(heat, self.spec.heat_size),
            peak=joined_peak(ready, [member.scale for member in members], self.spec.hottest),
            weights=means.new_full((len(maps),), 1 / len(maps)),
            dimensions=1,
        )


def restored_density(member: MemberSpec, state: Mapping[str, Tensor]) -> PatchDensity:
    flow = None
    if member.flow is not None:
        with torch.random.fork_rng(devices=[]):
            shape = (state["centres"].shape[1], 1, 1)  # it is alike at every position
            flow = build_flow(member.flow.space, shape, member.flow.sizes, member.flow.architecture)
        flow.load_state_dict(under("flow.", state))
        flow.accelerate()
    return PatchDensity(member.context, state, flow)


def _with_surround(heat: Tensor, spec: InspectionSpec) -> Tensor:
    """A wide mean, and what stands out of it. A wide fault may show at its edges alone."""

    def weights(length: int) -> Tensor:
        places = torch.arange(length).to(heat)
        return (-0.5 * ((places[:, None] - places) / spec.surround).square()).softmax(1)

    def mean(x: Tensor) -> Tensor:
        return weights(x.shape[1]) @ x @ weights(x.shape[2]).T

    # Capped, or one glaring spot would heat the whole photo.
    if spec.glare is None:
        wide = mean(heat.clamp_max(_GLARING * spec.faint))
    else:  # a thin hot edge would drown in a plain mean
        wide = mean(heat.clamp(-_COLDEST, spec.glare).exp()).log()
    return torch.maximum(wide, heat - spec.faint)


def on_grid(heat: Tensor, size: Size) -> Tensor:
    """Shrinking keeps the maxima, or a small defect would be averaged away."""
    if torch.compiler.is_compiling():
        heat = _shrunk(_shrunk(heat.mT, size[1]).mT, size[0])
    elif heat.shape[1:] != (fewer := (min(heat.shape[1], size[0]), min(heat.shape[2], size[1]))):
        heat = F.adaptive_max_pool2d(heat, fewer)
    return F.interpolate(heat[:, None], size, mode="bilinear")[:, 0]


def _shrunk(heat: Tensor, most: int) -> Tensor:
    """Adaptive max pooling of the rows, for a graph in which both of their numbers are free."""
    old = heat.shape[1]
    new: Any = torch.sym_min(old, most)
    edges = torch.arange(new + 1) * old
    first, last = edges[:-1] // new, (edges[1:] - 1) // new
    rows = torch.minimum(first[:, None] + torch.arange(old // new + 2), last[:, None])
    return heat[:, rows].amax(2)
