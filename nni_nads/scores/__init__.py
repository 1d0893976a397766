"""Scores: each is a formula over what an ensemble saw, with its parameters and fitted state."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from ..parts import find, restored
from ..settings import Settings
from ..views import View
from .base import Evidence, Score, State
from .disagreement import Disagreement
from .likelihood import Likelihood
from .local import Local
from .typicality import Typicality
from .waic import Waic

__all__ = ["Evidence", "Score", "State"]

_OURS: dict[str, type[Score]] = {
    "likelihood": Likelihood,
    "waic": Waic,
    "disagreement": Disagreement,
    "typicality": Typicality,
    "local": Local,
}

StoredScore = Annotated[
    SerializeAsAny[Score], BeforeValidator(lambda stored: restored("score", stored, _OURS))
]


def planned_scores(settings: Settings, view: View) -> dict[str, Score]:
    """Ours and the user's, as far as they apply to `view`."""
    kinds = {name: find("score", name, _OURS) for name in (*_OURS, *settings.extra_scores)}
    return {
        name: kind.plan(settings).model_copy(update={"kind": name})
        for name, kind in kinds.items()
        if view.form in kind.takes
    }
