"""Drawing the members' architectures ahead of their trials, so that the web UI can show them."""

from ..common.files import write_json
from ..common.progress import unwatched
from ..inspection.plan import PhotoPlan
from ..pipeline.planning import read_plan
from ..run.folder import SEARCH, Run
from .tuner import architectures_file


def write_architectures(run: Run) -> None:
    """Write what each member will draw from the finished search, by stage and extractor."""
    if isinstance(plan := read_plan(run), PhotoPlan):
        return
    from ..method.cache import RowCache
    from ..method.job import Job
    from ..method.members import drawn_members  # which brings NNI's spaces

    drawn: dict[str, dict[str, object]] = {stage: {} for stage in run.members}
    for name in plan.flows:
        members = drawn_members(Job(RowCache(run, plan), SEARCH, name, unwatched), run.members)
        for stage, architecture in zip(run.members, members.architectures, strict=True):
            drawn[stage][name] = architecture
    write_json(architectures_file(run), drawn)
