"""The second stage: fit one member of an ensemble."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..densities.centred import CentredDensity
from ..detection.member import Member
from ..detection.spec import FlowSpec, MemberSpec
from ..extractors.extraction import Features
from ..files import read_json, write_bytes
from ..progress import Watcher
from ..search.distribution import ArchitectureDistribution
from ..settings import Settings
from ..tensors import read_tensors, serialised
from ..training.batches import NormalExamples
from .cache import FeatureCache
from .fitting import fit_member, maps_of
from .job import Job, Result, once
from .limits import CROP
from .objective import Labels, in_bits
from .plan import build_space, space_sizes
from .row_cache import RowCache
from .run import SEARCH
from .search import learned_distribution

_SMOOTHING = 0.5  # a defect spans neighbouring positions, and noise does not
_TRAINING_CROPS, _VALIDATION_CROPS = 256, 48


def train_member(cache: FeatureCache, stage: str, name: str, watch: Watcher) -> Result:
    """The result holds its figures and the "member", unless this ensemble has fewer members."""
    run = cache.run
    if cache.plan.ensembles[name].is_of_flows:
        member, figures = _flow(cache, stage, name, watch)
    elif specs := read_json(run.result(SEARCH, name))["members"][run.members.index(stage) :]:
        member, figures = _closed_form(cache, stage, name, MemberSpec(**specs[0]), watch)
    else:
        return {}
    write_bytes(run.weights(stage, name), serialised(member.state_dict()))
    return figures | {"member": member.spec.model_dump()}


def trained_member(cache: FeatureCache, stage: str, name: str) -> Member | None:
    if (stored := read_json(cache.run.result(stage, name)).get("member")) is None:
        return None
    spec, state = MemberSpec(**stored), read_tensors(cache.run.weights(stage, name))
    return Member.restore(spec, cache.plan.input.extractors[spec.extractor], state)


def label_bits(cache: FeatureCache, members: Sequence[Member]) -> float:
    """The log-loss of these members together, at telling the labelled items apart."""
    labels = Labels.of(cache.listing())
    maps = [maps_of(cache, labels.entries, [member])[0] for member in members]
    return in_bits(labels.explained_by(maps, [member.spec for member in members]))


def _flow(cache: FeatureCache, stage: str, name: str, watch: Watcher) -> tuple[Member, Result]:
    """Draw an architecture from p(a), and train it by maximum likelihood."""
    assert isinstance(cache, RowCache)
    run, ensemble = cache.run, cache.plan.ensembles[name]
    job = Job(run, stage, name, ensemble.settings, cache.examples(name), watch)
    generator = torch.Generator().manual_seed(job.seed("architecture"))
    architecture = learned_distribution(run, name).sample(generator)
    torch.manual_seed(job.seed())
    space = build_space(job.settings, job.examples.shape)
    if job.settings.warm_start and run.weights(SEARCH, name).exists():
        space.load_state_dict(read_tensors(run.weights(SEARCH, name)))
        flow = space.freeze(architecture)
    else:
        flow = space.freeze(architecture)
        flow.initialize(job.examples.sample())
    figures = job.train(flow)
    spec = ensemble.member(flow=_flow_spec(job.settings, architecture, _SMOOTHING))
    return Member.of_flow(spec, flow, cache.plan.input.extractors[name]), dict(figures)


def _closed_form(
    cache: FeatureCache, stage: str, name: str, spec: MemberSpec, watch: Watcher
) -> tuple[Member, Result]:
    plan, seed, flows = (
        cache.plan,
        cache.run.seed(stage, "patches"),
        cache.plan.ensembles[name].flows,
    )
    member = fit_member(cache, spec, plan.fitted(spec.scale), seed)
    figures: Result = {}
    # A flow on top may yet be dropped, so the stage goes by how well the density alone detects.
    loss = {"default": label_bits(cache, [member])} if plan.validation else {}
    has_residuals = isinstance(member.density, CentredDensity) and member.channels > 1
    if flows and plan.holds_out and has_residuals:
        member, figures = _with_residual_flow(cache, stage, name, member.cpu(), flows, watch)
    elif plan.validation and not plan.holds_out:  # too few photos to keep any from it
        member = fit_member(cache, spec, plan.references([spec.scale]), seed)
    return member, figures | loss


def _with_residual_flow(
    cache: FeatureCache, stage: str, name: str, member: Member, settings: Settings, watch: Watcher
) -> tuple[Member, Result]:
    """Search a cell, and train a flow, on crops of what the density leaves unexplained."""
    run, plan = cache.run, cache.plan
    generator = torch.Generator().manual_seed(run.seed(stage, "crops"))
    crops = _crops(cache, member, plan.fitted(member.spec.scale), _TRAINING_CROPS, generator)
    held_out = _crops(cache, member, plan.validation, _VALIDATION_CROPS, generator)
    height, width = (min(crop.shape[axis] for crop in crops + held_out) for axis in (1, 2))
    rows = torch.stack([crop[:, :height, :width] for crop in crops + held_out])
    examples = NormalExamples(rows, range(len(crops)), range(len(crops), len(rows)))
    job = Job(run, stage, name, settings, examples, lambda p: watch(replace(p, figures={})))

    # The flows keep the identity as their first layer: the density has scaled these already.
    def search_cell() -> Result:
        torch.manual_seed((search := job._replace(name="cell")).seed())
        return search.search(build_space(settings, examples.shape))

    cells = once(run, stage, "cell", search_cell)["distribution"]
    torch.manual_seed(job.seed())
    architecture = ArchitectureDistribution.from_json(cells).sample(generator)
    figures = job.train(flow := build_space(settings, examples.shape).freeze(architecture))
    alone = torch.distributions.Normal(0.0, 1.0).log_prob(rows[len(crops) :]).sum((1, 2, 3)).mean()
    figures["base_bits_per_dim"] = examples.bits_per_dim(alone.item())
    return member.with_flow(flow, _flow_spec(settings, architecture)), dict(figures)


@torch.no_grad()
def _crops(
    cache: FeatureCache,
    member: Member,
    items: Sequence[int],
    count: int,
    generator: torch.Generator,
) -> list[Tensor]:
    """Of the residuals, with no memory of what each photo shows."""
    assert isinstance(member.density, CentredDensity)
    scale, name = member.spec.scale, member.spec.extractor
    tiles = [(entry, *own) for entry in cache.entries(items) for own in cache.tiles(entry, scale)]
    each = max(1, math.prod(cache.grid(tiles[0][2], name).shape[2:]) // CROP**2)
    crops = []
    for k in torch.randperm(len(tiles), generator=generator)[: math.ceil(count / each)].tolist():
        entry, tile, key = tiles[k]
        grid = member.centred(Features(tile, {name: cache.grid(key, name).cpu()}))
        (z,) = member.density.residuals(grid, cache.related(entry))
        for _ in range(each):
            top, left = (
                int(torch.randint(max(1, side - CROP + 1), (), generator=generator))
                for side in z.shape[1:]
            )
            crops.append(z[:, top : top + CROP, left : left + CROP].clone())
    return crops


def _flow_spec(settings: Settings, architecture: dict[str, str], smoothing: float = 0) -> FlowSpec:
    sizes = space_sizes(settings)
    return FlowSpec(
        space=settings.space, sizes=sizes, architecture=architecture, smoothing=smoothing
    )
