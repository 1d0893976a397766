"""The second stage: fit one member of an ensemble."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..detection.member import Member
from ..detection.spec import FLOW, FlowSpec, MemberSpec
from ..files import read_json, write_bytes
from ..progress import Progress, Watcher
from ..search.drawing import drawn_apart
from ..tensors import read_tensors, serialised
from .cache import FeatureCache
from .cross_fitting import cross_fitted
from .fitting import draw_to_keep, maps_of
from .job import Job, Result
from .objective import Labels
from .plan import build_space, space_sizes
from .row_cache import RowCache
from .run import SEARCH
from .search import chosen_members, chosen_scales, learned_distribution, screening

_SMOOTHING = 0.5  # a defect spans neighbouring positions, and noise does not


class Trained(NamedTuple):
    member: Member
    maps: dict[str, Tensor]  # of the cache's entries, by name, as if it had never seen them


def train_member(cache: FeatureCache, stage: str, name: str, watch: Watcher) -> Result:
    """The result holds its figures and the "member", unless this ensemble has fewer members."""
    run, plan = cache.run, cache.plan
    if plan.ensembles[name].is_of_flows:
        member, figures = _flow(cache, stage, name, watch)
    elif specs := chosen_members(cache, name)[run.members.index(stage) :]:
        watch(Progress(f"{stage} {name}", 0, 1))
        member, maps = closed_form(cache, specs[0], run.seed(stage, "patches"), watch)
        watch(Progress(f"{stage} {name}", 1, 1))
        labels = Labels.of(cache.listing()) if plan.validation else None
        figures = {"default": label_bits(labels, [maps], specs[:1])} if labels else {}
        write_bytes(_maps_file(cache, stage, name), serialised(maps))
    else:
        return {}
    write_bytes(run.weights(stage, name), serialised(member.state_dict()))
    return figures | {"member": member.spec.model_dump()}


def trained_member(cache: FeatureCache, stage: str, name: str, watch: Watcher) -> Trained | None:
    if (stored := read_json(cache.run.result(stage, name)).get("member")) is None:
        return None
    spec, path = MemberSpec(**stored), _maps_file(cache, stage, name)
    if spec.density != FLOW and not path.exists():  # the cache was deleted
        return closed_form(cache, spec, cache.run.seed(stage, "patches"), watch)
    state = read_tensors(cache.run.weights(stage, name))
    member = Member.restore(spec, cache.plan.input.extractors[spec.extractor], state)
    return Trained(member, read_tensors(path) if path.exists() else {})


def closed_form(cache: FeatureCache, spec: MemberSpec, seed: int, watch: Watcher) -> Trained:
    plan, listing, found = cache.plan, cache.listing(), screening(cache, watch)
    entries = listing["varied"] + listing["synthetic"] + listing["known"]
    if plan.calibration:
        strata = found.strata(plan.fitted(spec.scale))
        member = draw_to_keep(cache, spec, strata, seed).member(spec)
        (maps,) = maps_of(cache, entries := listing["good"] + entries, [member])
    else:
        items = plan.references(chosen_scales(cache))
        entries = cache.entries(items) + entries
        member, maps = cross_fitted(cache, spec, found.strata(items), found.sound, entries, seed)
    return Trained(member, {entry.name: own for entry, own in zip(entries, maps, strict=True)})


def label_bits(
    labels: Labels, maps: Sequence[Mapping[str, Tensor]], specs: Sequence[MemberSpec]
) -> float:
    """The log-loss of members with these maps, at telling the labelled items apart."""
    return labels.bits([[own[e.name] for e in labels.entries] for own in maps], specs)


def _maps_file(cache: FeatureCache, stage: str, name: str) -> Path:
    return cache.folder / "cross-fitted" / f"{stage}-{name}.safetensors"


def _flow(cache: FeatureCache, stage: str, name: str, watch: Watcher) -> tuple[Member, Result]:
    """Draw an architecture from p(a), and train it by maximum likelihood."""
    assert isinstance(cache, RowCache)
    run, ensemble = cache.run, cache.plan.ensembles[name]
    job = Job(run, stage, name, ensemble.settings, cache.examples(name), watch)
    # Members train side by side, so each repeats the draws of those before it.
    stages = run.members[: 1 + run.members.index(stage)]
    generators = (torch.Generator().manual_seed(run.seed(s, name, "architecture")) for s in stages)
    *_, architecture = drawn_apart(learned_distribution(run, name), generators)
    torch.manual_seed(job.seed())
    space = build_space(job.settings, job.examples.shape)
    if job.settings.warm_start and run.weights(SEARCH, name).exists():
        space.load_state_dict(read_tensors(run.weights(SEARCH, name)))
        flow = space.freeze(architecture)
    else:
        flow = space.freeze(architecture)
        flow.initialize(job.examples.sample())
    figures = job.train(flow)
    spec = ensemble.member(
        flow=FlowSpec(
            space=job.settings.space,
            sizes=space_sizes(job.settings),
            architecture=architecture,
            smoothing=_SMOOTHING,
        )
    )
    return Member.of_flow(spec, flow, cache.plan.input.extractors[name]), dict(figures)
