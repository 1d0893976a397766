"""The second stage: fit one member's base density, then search and train a flow on top of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...detection.patch_density import PatchDensity
from ...detection.spec import PHOTO, FlowSpec, MemberSpec
from ...detection.storage import serialised
from ...files import read_json, write_bytes
from ...progress import Progress, Watcher
from ...search.distribution import ArchitectureDistribution
from ...training.batches import NormalExamples
from ...views import MapView
from ..bases import BASES
from ..job import Job, once
from ..member import train_flow
from ..plan import Plan, build_space, space_sizes
from ..run import SEARCH, Run
from ..search import search
from .features import FeatureCache, good
from .judging import label_bits
from .sampling import Mask, sample_patches

CROP = 12  # positions a side
_TRAINING_CROPS, _VALIDATION_CROPS = 256, 48
_MIN_SAMPLE = 24_000


def chosen_members(run: Run) -> list[MemberSpec]:
    return [MemberSpec(**own) for own in read_json(run.result(SEARCH, PHOTO))["members"]]


def fitted_base(
    cache: FeatureCache,
    member: MemberSpec,
    items: Sequence[int],
    seed: int,
    mask: Mask | None = None,
) -> PatchDensity:
    size = cache.own.budget.remembered
    (sample,) = sample_patches(
        cache,
        items,
        member.scale,
        member.layer,
        [member.context],
        max(size, _MIN_SAMPLE),
        seed,
        mask,
    )
    return BASES[member.base](sample, size)


def fit_member(run: Run, plan: Plan, stage: str, watch: Watcher) -> dict[str, Any]:
    cache, member = FeatureCache(run, plan), chosen_members(run)[run.members.index(stage)]
    items, seed = cache.training(member.scale), run.seed(stage, "patches")
    density, result = fitted_base(cache, member, items, seed), {"flow": None}

    def without_figures(progress: Progress) -> None:
        watch(replace(progress, figures={}))

    # Its flow may yet be dropped, so the stage goes by how well the base density detects.
    loss = {"default": label_bits(cache, [member], [density])} if plan.validation else {}
    if plan.calibration and plan.validation:
        density, result = _with_flow(run, cache, stage, member, density.cpu(), without_figures)
    elif plan.validation:  # too few photos to keep any from it, or to stop a flow's training by
        density = fitted_base(cache, member, items + plan.validation, seed)
    write_bytes(run.weights(stage, PHOTO), serialised(density.state_dict()))
    return result | loss


def _with_flow(
    run: Run,
    cache: FeatureCache,
    stage: str,
    member: MemberSpec,
    base: PatchDensity,
    watch: Watcher,
) -> tuple[PatchDensity, dict[str, Any]]:
    settings, generator = cache.own.flows, torch.Generator().manual_seed(run.seed(stage, "crops"))
    crops = _crops(cache, member, base, cache.training(member.scale), _TRAINING_CROPS, generator)
    held_out = _crops(cache, member, base, cache.plan.validation, _VALIDATION_CROPS, generator)
    height, width = (min(crop.shape[axis] for crop in crops + held_out) for axis in (1, 2))
    rows = torch.stack([crop[:, :height, :width] for crop in crops + held_out])
    view = MapView(shape=rows.shape[1:])
    examples, validation = (
        NormalExamples(rows, range(len(crops)), view),
        range(len(crops), len(rows)),
    )

    # The flows keep the identity as their first layer: the base density has scaled these already.
    def search_cell() -> dict[str, Any]:
        job = Job(run, stage, "cell", settings, examples, validation, watch)
        torch.manual_seed(job.seed())
        return search(job, build_space(settings, view.shape))

    cells = ArchitectureDistribution.from_json(
        once(run, stage, "cell", search_cell)["distribution"]
    )
    job = Job(run, stage, PHOTO, settings, examples, validation, watch)
    torch.manual_seed(job.seed())
    architecture = cells.sample(generator)
    flow = build_space(settings, view.shape).freeze(architecture)
    figures = train_flow(job, flow)

    normal = torch.distributions.Normal(0.0, 1.0)
    alone = view.bits_per_dim(normal.log_prob(rows[len(crops) :]).sum((1, 2, 3)).mean().item())
    spec = FlowSpec(space=settings.space, sizes=space_sizes(settings), architecture=architecture)
    return base.with_flow(flow), figures | {"base_bits_per_dim": alone, "flow": spec.model_dump()}


@torch.no_grad()
def _crops(
    cache: FeatureCache,
    member: MemberSpec,
    base: PatchDensity,
    items: Sequence[int],
    count: int,
    generator: torch.Generator,
) -> list[Tensor]:
    """Of what the base density leaves, with no memory of what each photo shows."""
    tiles = [(item, *own) for item in items for own in cache.tiles(good(item), member.scale)]
    each = max(1, math.prod(cache.features(tiles[0][2], member.layer).shape[2:]) // CROP**2)
    crops = []
    for k in torch.randperm(len(tiles), generator=generator)[: math.ceil(count / each)].tolist():
        item, tile, key = tiles[k]
        (z,) = base.remainders(cache.features(key, member.layer).cpu(), tile, cache.own.akin(item))
        for _ in range(each):
            top, left = (
                int(torch.randint(max(1, side - CROP + 1), (), generator=generator))
                for side in z.shape[1:]
            )
            crops.append(z[:, top : top + CROP, left : left + CROP].clone())
    return crops
