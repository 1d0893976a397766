"""The commands that compare methods and draw the paper's figures."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import NadsError
from .options import Inliers, Outliers, RunFolder, settings_from, with_settings
from .terminal import progress_bars


@with_settings
def compare(
    data: Annotated[list[str], Argument(help="The normal images, or else finished run folders.")],
    out: Annotated[Path, Option(help="The folder for the table. The same command resumes it.")],
    inliers: Inliers = None,
    outliers: Outliers = None,
    methods: Annotated[str | None, Option(help="Such as nads,darts,uniform,odin.")] = None,
    seeds: Annotated[int | None, Option(help="How many for each method; 3 by default.")] = None,
    auxiliary: Annotated[
        str | None, Option(help="Outliers for the baselines to learn from.")
    ] = None,
    **given: Any,
) -> None:
    """Run several methods with several seeds on the same data and budget, and say which wins."""
    from ..comparison.closing import closing_words

    if len(data) > 1 or (Path(data[0]) / "run.json").is_file():
        from ..comparison.table import write_table

        if any([inliers, outliers, methods, seeds, auxiliary, *given.values()]):
            raise NadsError("Finished runs are compared as they are, so only --out applies.")
        write_table([Path(word) for word in data], out)
        print(closing_words(out))
        return
    from ..comparison.grid import Comparison

    settings = settings_from(data=data[0], out=out, inliers=inliers, outliers=outliers, **given)
    grid = {"methods": methods, "seeds": seeds, "auxiliary": auxiliary}
    comparison = Comparison.parse(settings.given() | grid, Path.cwd())
    from ..comparison import entries

    with progress_bars() as watch:
        entries.compare(comparison, watch)
    print(closing_words(comparison.folder))


def figures(
    run: RunFolder,
    inliers: Inliers = None,
    outliers: Outliers = None,
    out: Annotated[Path | None, Option(help="The folder to write; else RUN/figures.")] = None,
) -> None:
    """Draw the paper's figures: cells, operations by depth, ensemble size, curves and samples."""
    from ..comparison.figures import write_figures

    with progress_bars() as watch:
        written = write_figures(run, out or run / "figures", inliers, outliers or (), watch)
    print(*written, sep="\n")
