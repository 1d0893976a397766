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
    from ..method.fit import drawn_members  # these bring NNI's spaces
    from ..method.plan import build_space

    drawn: dict[str, dict[str, object]] = {stage: {} for stage in run.members}
    for name, settings in plan.flows.items():
        space = build_space(settings, plan.input.extractors[name].shape)
        members = drawn_members(run, name, space, run.members)
        for stage, architecture in zip(run.members, members.architectures, strict=True):
            drawn[stage][name] = architecture
    write_json(architectures_file(run), drawn)
