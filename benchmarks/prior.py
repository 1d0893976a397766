"""Learns the search's prior from the real defects in the sets' development halves.

    python benchmarks/prior.py WORK

WORK holds the tables of benchmarks/candidates.py. WORK/priors gets all.json, which is shipped as
nni_nads/pipeline/prior.json, and for each set one that has not seen it.
"""

import argparse
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from halves import DEVELOPMENT
from tables import Table, labels_of, read_tables

from nni_nads.files import write_json
from nni_nads.pipeline.objective import OFFSET, SLOPE
from nni_nads.pipeline.prior import COARSE, FINE, Gains, fine_scales

MEMBERS = 5
# Among so many candidates, some gain on synthetic anomalies by chance. This is what a gain has to
# exceed, in nats an item.
DEPARTURE = 0.01

Member = tuple[str, ...]  # a candidate for each choice, the scale first


@cache
def log_likelihood(table: Table, members: tuple[Member, ...]) -> float:
    """Of the real labels, in nats an item."""
    ensemble, (good, bad) = table.ensemble, table.tested(DEVELOPMENT)
    scales = {COARSE: ensemble.scales[0], FINE: fine_scales(table.plan, ensemble.scales)[0]}
    specs = [
        ensemble.member(**dict(zip(ensemble.choices, (scales[scale], *rest), strict=True)))
        for scale, *rest in members
    ]
    labels = labels_of(good=len(good), synthetic=len(bad))
    scores = labels.scores(table.peaks(specs, np.concatenate([good, bad])))
    return float(labels.log_likelihoods(SLOPE * scores + OFFSET).mean())


def learn(tables: list[Table]) -> list[Gains]:
    """Members are added one by one, each the best for all sets together."""
    choices = tables[0].ensemble.choices | {"scale": [FINE, COARSE]}

    def worth(members: list[Member]) -> float:
        return float(np.mean([log_likelihood(table, tuple(sorted(members))) for table in tables]))

    members: list[Member] = []
    for _ in range(MEMBERS):
        members.append(max(product(*choices.values()), key=lambda new: worth([*members, new])))

    def gain(k: int, field: int, name: str) -> float:
        changed = (*members[k][:field], name, *members[k][field + 1 :])
        change = worth([*members[:k], changed, *members[k + 1 :]]) - worth(members)
        return 0.0 if changed == members[k] else round(min(change, 0.0) - DEPARTURE, 3)

    return [
        {
            field: {name: gain(k, index, name) for name in names}
            for index, (field, names) in enumerate(choices.items())
        }
        for k in range(MEMBERS)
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
