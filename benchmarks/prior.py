"""Learns the search's prior from the real defects in the sets' development halves.

    python benchmarks/prior.py WORK

WORK holds the tables of benchmarks/candidates.py. WORK/priors gets all.json, which is shipped as
nni_nads/pipeline/prior.json, and for each set one that has not seen it.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
from halves import DEVELOPMENT
from tables import Table, read_tables

from nni_nads.detection.spec import MemberSpec
from nni_nads.files import write_json
from nni_nads.pipeline.prior import COARSE, FINE, Gains, fine_scales

Member = tuple[str, ...]  # a candidate for each choice, the scale first

# These are the prior's likeliest. Members chosen from all candidates fit seven sets and do worse on
# the eighth, even if one is changed only where the seven agree. So only the gains are learned.
MEMBERS: list[Member] = [
    (FINE, "block9", "alone", "memory-bank", "peak"),
    (FINE, "colour", "template", "gaussian", "area"),
    (FINE, "block7", "alone", "memory-bank", "contrast"),
    (FINE, "block9", "whole-image", "memory-bank", "contrast"),
    (COARSE, "block9", "position", "memory-bank", "peak"),
]
# Near those members, a gain on synthetic anomalies is mostly chance: one of 0.03 nats an item comes
# and goes with the seed. With 50 good photos to judge by, a gain has to exceed about that.
DEPARTURE = 0.08
REAL_WORTH = 4  # of a gain on the other products' real defects, for the same reason


def specs_of(table: Table, members: tuple[Member, ...]) -> list[MemberSpec]:
    ensemble = table.ensemble
    scales = {COARSE: ensemble.scales[0], FINE: fine_scales(table.plan, ensemble.scales)[0]}
    return [
        ensemble.member(**dict(zip(ensemble.choices, (scales[scale], *rest), strict=True)))
        for scale, *rest in members
    ]


@cache
def unforeseen(table: Table, members: tuple[Member, ...]) -> float:
    """The real labels' log-likelihood, less what the search will add from synthetic anomalies.

    Those favour early blocks on every product. Only what differs by product should move a search.
    """
    specs = specs_of(table, members)
    real = table.real_log_likelihood(specs, DEVELOPMENT)
    synthetic = table.log_likelihood(specs, table.labels, table.searched)
    return REAL_WORTH * real - table.labels.evidence * synthetic


def learn(tables: list[Table]) -> list[Gains]:
    choices = tables[0].ensemble.choices | {"scale": [FINE, COARSE]}

    def gain(k: int, field: str, name: str) -> float:
        """When member `k` takes that candidate."""
        new = tuple((dict(zip(choices, MEMBERS[k], strict=True)) | {field: name}).values())
        if new == MEMBERS[k]:
            return 0.0
        changed = (*MEMBERS[:k], new, *MEMBERS[k + 1 :])
        gains = [unforeseen(own, changed) - unforeseen(own, tuple(MEMBERS)) for own in tables]
        return round(min(np.mean(gains), 0) - DEPARTURE, 3)

    return [
        {field: {name: gain(k, field, name) for name in names} for field, names in choices.items()}
        for k in range(len(MEMBERS))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    tables = read_tables(work := parser.parse_args().work)
    write_json(work / "priors/all.json", learn(tables))
    for table in tables:
        others = [own for own in tables if own is not table]
        write_json(work / f"priors/without-{table.name}.json", learn(others))


if __name__ == "__main__":
    main()
