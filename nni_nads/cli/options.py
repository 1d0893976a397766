"""The arguments that commands share, and what they stand for."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..settings import Settings

if TYPE_CHECKING:
    from ..detection.fitted import FittedDetector

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run folder or a saved detector.")]
Data = Annotated[str, Argument(help="A folder, an array or IDX file, or a set such as mnist:test.")]
Inliers = Annotated[str | None, Option(help="Normal data to evaluate on.")]
Outliers = Annotated[list[str] | None, Option(help="Outlier data to evaluate on; one or several.")]
Rate = Annotated[float | None, Option(help="The share of normal items to flag, such as 0.01.")]
Score = Annotated[str, Option(help="default, likelihood, waic, disagreement, typicality or local.")]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a flag for every setting that it does not name itself."""
    *own, _ = inspect.signature(command).parameters.values()
    for name, field in Settings.model_fields.items():
        if name not in command.__annotations__:
            option = Option(help=field.description, rich_help_panel="Settings (docs/settings.md)")
            is_switch = field.annotation in (bool, bool | None)
            kind = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
            own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command


def load_detector(run: Path) -> "FittedDetector":
    from ..detection.fitted import FittedDetector

    return FittedDetector.load(run)


def settings_from(**given: Any) -> Settings:
    return Settings.parse(given).anchored(Path.cwd())
