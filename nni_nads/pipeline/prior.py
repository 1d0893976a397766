"""What is expected of a detector's choices before any of the user's items is seen.

A gain is what a candidate adds to the likelihood of real defects' labels, in nats an item, when it
takes the place of a member's best. `benchmarks/prior.py` learns `prior.json` from real products.
"""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path

from ..detection.spec import label_of
from ..extractors.colour import COLOUR
from ..extractors.tiling import side_of
from ..files import read_json
from ..search.distribution import ArchitectureDistribution
from .plan import EnsemblePlan, Plan

Gains = dict[str, dict[str, float]]  # of one member: by the choice, and then by the candidate

TABLE = Path(__file__).with_suffix(".json")
TEMPERATURE = 0.01  # the loss that makes a candidate e times less likely
FINE, COARSE = "fine", "coarse"
COARSE_SCALE, FINE_SCALE = 224, 420  # at which it was learned: one window, and four

_DEPARTURE, _NEVER = -0.03, -1.0  # gains, where none were learned
_USUAL = {"context": "alone", "density": "memory-bank", "pooling": "peak"}
_TEMPLATE = _USUAL | {"extractor": COLOUR, "context": "template", "density": "gaussian"}
_SPECIAL = (COLOUR, "direction")  # extractors that have to show that they suit the data


def learned_gains() -> list[Gains]:
    """Of each member, the most useful first."""
    return read_json(TABLE)


def prior_of(plan: Plan, ensemble: EnsemblePlan) -> tuple[ArchitectureDistribution, int]:
    """Over the architectures of `DefectSpace`, and for how many members."""
    choices, count = ensemble.choices, ensemble.settings.members
    table = learned_gains()
    if any(set(own) - table[0][k].keys() for k, own in choices.items() if k != "scale"):
        table = _taking_turns(choices)
    table = [own for own in table if _allows_template(choices) or not _is_template(own)]
    table = [_fixed(own) if _is_template(own) else own for own in table]
    if plan.input.tiling is None:  # each is fitted to all items, so a repeat would add nothing
        count = min(count, len(table))
    logits = {}
    for member, gains in enumerate(islice(cycle(table), count)):
        gains = gains | {"scale": _of_scales(plan, ensemble, member, gains["scale"])}
        for field, names in choices.items():
            if len(names) > 1:
                logits[label_of(field, member)] = {k: gains[field][k] / TEMPERATURE for k in names}
    values = {label: list(own) for label, own in logits.items()}
    return ArchitectureDistribution(values, {k: [*v.values()] for k, v in logits.items()}), count


def fine_scales(plan: Plan, scales: Sequence[int]) -> list[int]:
    """One that shows every pixel is fine enough, and costs less than a finer one."""
    tiling = plan.input.tiling
    enough = min(FINE_SCALE, scales[-1], side_of(tiling.typical) if tiling else 0)
    return [scale for scale in scales if scale >= enough]


def _taking_turns(choices: Mapping[str, Sequence[str]]) -> list[Gains]:
    """For candidates that were never tried on real defects: a bank of each, and the template."""
    names = [name for name in choices["extractor"] if name not in _SPECIAL] or choices["extractor"]
    if "scale" in choices:  # a backbone's middle layers serve best
        names = sorted(names, key=lambda name: abs(names.index(name) - len(names) // 2))
    members = [_USUAL | {"extractor": name} for name in names]
    if _allows_template(choices):
        members.insert(1, _TEMPLATE)
    return [
        {
            field: {own: _DEPARTURE * (own != best) for own in choices[field]}
            for field, best in member.items()
        }
        | {"scale": {FINE: 0.0, COARSE: _DEPARTURE}}
        for member in members
    ]


def _allows_template(choices: Mapping[str, Sequence[str]]) -> bool:
    return COLOUR in choices["extractor"] and "template" in choices["context"]


def _is_template(gains: Gains) -> bool:
    return gains["extractor"].get(COLOUR) == gains["context"].get("template") == 0


def _fixed(gains: Gains) -> Gains:
    """Synthetic anomalies are seldom of the kind that only a template sees, so a search would
    trade it away, and then pass a missing screw.
    """
    return {field: {k: _NEVER * (v != 0) for k, v in own.items()} for field, own in gains.items()}


def _of_scales(
    plan: Plan, ensemble: EnsemblePlan, member: int, gains: Mapping[str, float]
) -> dict[str, float]:
    scales, fine = ensemble.scales, fine_scales(plan, ensemble.scales)
    if ensemble.settings.smallest_defect and member == 0:  # no other scale would see it
        return {str(scale): _NEVER * (scale != scales[-1]) for scale in scales}
    own = fine[-1 - member % len(fine)] if ensemble.settings.smallest_defect else fine[0]
    return {
        str(scale): gains[FINE if scale in fine else COARSE]
        + _DEPARTURE * (scale in fine and scale != own)
        for scale in scales
    }
