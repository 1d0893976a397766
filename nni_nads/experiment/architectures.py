"""Drawing the members' architectures ahead of their trials, so that the web UI can show them."""

from ..common.files import write_json
from ..inspection.plan import PhotoPlan
from ..pipeline.planning import read_plan
from ..run.folder import Run
from .tuner import architectures_file


def write_architectures(run: Run) -> None:
    """Write what each member will draw from the finished search, by stage and extractor."""
    if isinstance(plan := read_plan(run), PhotoPlan):
        return
    from ..method.fit import learned_distribution  # these bring NNI's spaces
    from ..method.plan import build_space
    from ..search.drawing import Members
    from ..search.supernet import Mutation, Supernet

    drawn: dict[str, dict[str, object]] = {stage: {} for stage in run.members}
    for name, settings in plan.flows.items():
        space = build_space(settings, plan.input.extractors[name].shape)
        members = Members(
            Supernet(space, Mutation().mutate_model),
            learned_distribution(run, name),
            seeds=[run.seed(stage, name, "architecture") for stage in run.members],
        )
        for stage, architecture in zip(run.members, members.architectures, strict=True):
            drawn[stage][name] = architecture
    write_json(architectures_file(run), drawn)
