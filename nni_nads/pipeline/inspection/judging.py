"""Each base density's maps of the photos that judge the search, and their verdict on a set."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from ... import hardware, presets
from ...backbones.network import Layer
from ...detection.inspector import POOLINGS, joined_peak, pooled, stitched, usual_of
from ...detection.patch_density import CONTEXTS
from ...detection.spec import MemberSpec
from ...detection.storage import read_tensors, serialised
from ...files import write_bytes
from ...progress import Progress, Watcher
from ...views.optics import Tile
from ..bases import BASES
from ..jury import Jury, in_bits
from ..plan import InspectionPlan
from ..run import Run
from .features import FeatureCache
from .sampling import sample_patches

HOTTEST = 3
_SAMPLE, _REMEMBERED = 16_000, 4096  # patches; a member is fitted again, to more
_COST = 0.03  # nats a photo, for running every scale to the deepest layer
PLAIN = {"context": "alone", "base": "memory", "pooling": "peak"}

Maps = Sequence[Tensor]  # one member's, for each judged photo


def ready_maps(jury: Jury, maps: Maps, pooling: str) -> list[Tensor]:
    usual = usual_of(maps[: jury.good], pooling)
    return [pooled(own, pooling, usual) for own in maps]


def set_scores(jury: Jury, ready: Sequence[Maps], scales: Sequence[int]) -> np.ndarray:
    peaks = [joined_peak(own, scales, HOTTEST).item() for own in zip(*ready, strict=True)]
    return jury.deviations(np.array(peaks))


def choices_of(plan: InspectionPlan) -> dict[str, list[str]]:
    return {
        "scale": [str(scale) for scale in plan.scales],
        "layer": list(plan.layers),
        "context": list(CONTEXTS),
        "base": list(BASES),
        "pooling": list(POOLINGS),
    }


def departures(member: MemberSpec) -> float:
    """From the plain choices. A mixture is not far from a memory."""
    own = [getattr(member, choice) for choice in PLAIN]
    return sum(1 / 3 if name == "mixture" else name not in PLAIN.values() for name in own)


def backbone_work(layers: Mapping[str, Layer], sights: Iterable[tuple[int, str]]) -> float:
    """For a photo, in whole passes at 224. The layers of one scale share a pass."""
    depths: dict[int, float] = {}
    for scale, layer in sights:
        depths[scale] = max(depths.get(scale, 0), layers[layer].depth)
    return sum(depth * (scale / presets.BACKBONE_SIDE) ** 2 for scale, depth in depths.items())


def cost(plan: InspectionPlan, members: Sequence[MemberSpec]) -> float:
    """In nats, for the backbone, which is nearly all the work."""
    most = backbone_work(plan.layers, product(plan.scales, plan.layers))
    return _COST * backbone_work(plan.layers, (member.sight for member in members)) / most


@torch.no_grad()
def maps_of(
    cache: FeatureCache,
    names: Sequence[str],
    scale: int,
    layer: str,
    densities: Sequence[nn.Module],
) -> list[Maps]:
    """Each density's. A tile that a made outlier shares with its photo is looked at once."""
    densities = [density.to(hardware.device()) for density in densities]
    seen: dict[tuple[Tile, str], list[Tensor]] = {}
    maps: list[list[Tensor]] = [[] for _ in densities]
    for name in names:
        tiles, without = cache.tiles(name, scale), cache.overlapped(name)
        for tile, key in tiles:
            if (tile, key) not in seen:
                features = cache.features(key, layer)
                seen[tile, key] = [density(features, tile, without).cpu() for density in densities]
        for k, own in enumerate(maps):
            own.append(stitched([(tile, seen[tile, key][k]) for tile, key in tiles]))
    return list(maps)


def label_bits(
    cache: FeatureCache, members: Sequence[MemberSpec], densities: Sequence[nn.Module]
) -> float:
    """The log-loss of these members together, at telling the judged photos apart."""
    jury, ready = Jury.of(cache.judged()), []
    for member, density in zip(members, densities, strict=True):
        (maps,) = maps_of(cache, jury.names, member.scale, member.layer, [density])
        ready.append(ready_maps(jury, maps, member.pooling))
    return in_bits(jury.log_likelihoods(set_scores(jury, ready, [m.scale for m in members])))


def try_densities(
    run: Run, cache: FeatureCache, jury: Jury, scales: Sequence[int], watch: Watcher
) -> dict[tuple[int, str, str, str], Maps]:
    """The maps under each scale, layer, context and base. Those that are cached are kept."""
    sights, kinds = list(product(scales, cache.own.layers)), list(product(CONTEXTS, BASES))
    tried: dict[tuple[int, str, str, str], Maps] = {}
    for done, (scale, layer) in enumerate(sights, 1):
        path = run.cache / "maps" / f"{layer}-at-{scale}.safetensors"
        stacks = read_tensors(path) if path.exists() else {}
        if names := [name for name in jury.names if name not in stacks]:
            items, seed = cache.training(scale), run.seed("patches", scale, layer)
            samples = sample_patches(cache, items, scale, layer, list(CONTEXTS), _SAMPLE, seed)
            densities = [fit(sample, _REMEMBERED) for sample in samples for fit in BASES.values()]
            by_photo = zip(*maps_of(cache, names, scale, layer, densities), strict=True)
            stacks |= zip(names, map(torch.stack, by_photo), strict=True)
            write_bytes(path, serialised(stacks))
        for k, (context, base) in enumerate(kinds):
            tried[scale, layer, context, base] = [stacks[name][k] for name in jury.names]
        watch(Progress("densities", done, len(sights)))
    return tried
