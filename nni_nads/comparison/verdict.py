"""Saying in one sentence whether a comparison's first method beat the others."""

from collections.abc import Sequence
from typing import NamedTuple

from .results import DETECTION, LIKELIHOOD, Measure, Result


class Question(NamedTuple):
    """A measure that gets a verdict. `sign` is 1 where higher is better, and -1 where lower is."""

    title: str
    measure: Measure
    unit: str
    sign: int
    form: str


def questions(results: Sequence[Result]) -> list[Question]:
    """Return the two questions. Runs without test sets are judged by their held-out items."""
    is_tested = any(result.measure == LIKELIHOOD for result in results)
    likelihood = LIKELIHOOD if is_tested else Measure("bits_per_dim")
    return [
        Question("Likelihood", likelihood, "bits/dim", -1, ".3f"),
        Question("Detection", DETECTION, "AUROC", 1, ".4f"),
    ]


def verdict(question: Question, results: Sequence[Result]) -> str:
    """Return the sentence, which claims a gap only if the seeds' interval leaves out zero."""
    first, clauses = results[0].method, []
    differences = {
        r.method: r.difference for r in results if r.measure == question.measure and r.difference
    }
    if not differences:
        return (
            f"{question.title}: no verdict, since no method has a figure to set beside {first}'s."
        )
    behind: list[str] = []
    ahead: list[str] = []
    level, untested = [], []
    for method, (mean, margin) in differences.items():
        if margin is None:
            untested.append(method)
        elif abs(mean) <= margin:
            level.append(method)
        else:
            by = f"{abs(mean):{question.form}} ± {margin:{question.form}} {question.unit}"
            (ahead if question.sign * mean > 0 else behind).append(f"{method} by {by}")
    if behind:
        clauses.append(f"{first} beats {_listed(behind)}")
    if ahead:
        clauses.append(f"{first} loses to {_listed(ahead)}")
    if level:
        clauses.append(f"the seeds do not tell {first} from {_listed(level, 'or')}")
    if untested:
        clauses.append(
            f"no verdict against {_listed(untested, 'or')}, since one seed may be chance"
        )
    return f"{question.title}: {'; '.join(clauses)}."


def _listed(names: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
