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
from scipy.stats import sem
from tables import Table, labels_of, read_tables

from nni_nads.files import write_json
from nni_nads.pipeline.objective import OFFSET, SLOPE
from nni_nads.pipeline.prior import COARSE, FINE, Gains, fine_scales

Member = tuple[str, ...]  # a candidate for each choice, the scale first

# Members chosen freely from all candidates fit seven sets, and do worse on the eighth. So these
# are changed only where the sets agree: by so many standard errors of the gain.
START: list[Member] = [
    (scale, f"block{block}", "alone", "memory-bank", "peak")
    for scale, block in [(FINE, 9), (FINE, 7), (FINE, 11), (COARSE, 9), (COARSE, 7)]
]
AGREEMENT = 2
# Among so many candidates, some gain on synthetic anomalies by chance. This is what a gain has to
# exceed, in nats an item.
DEPARTURE = 0.01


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
    choices, members = tables[0].ensemble.choices | {"scale": [FINE, COARSE]}, list(START)

    def changed(k: int, field: str, name: str) -> Member:
        return tuple((dict(zip(choices, members[k], strict=True)) | {field: name}).values())

    def gains(k: int, new: Member) -> np.ndarray:
        """In each set, when member `k` gives way to `new`."""
        after, before = (
            np.array([log_likelihood(table, tuple(sorted(own))) for table in tables])
            for own in ([*members[:k], new, *members[k + 1 :]], members)
        )
        return after - before

    def sure_gain(change: tuple[int, Member]) -> float:
        return (own := gains(*change)).mean() - AGREEMENT * sem(own)

    def best_change() -> tuple[int, Member]:
        options = [(field, name) for field, names in choices.items() for name in names]
        changes = ((k, changed(k, *own)) for k in range(len(members)) for own in options)
        return max(changes, key=sure_gain)

    while sure_gain(change := best_change()) > 0:
        members[change[0]] = change[1]

    def stored(k: int, new: Member) -> float:
        return 0.0 if new == members[k] else round(min(gains(k, new).mean(), 0) - DEPARTURE, 3)

    return [
        {
            field: {name: stored(k, changed(k, field, name)) for name in names}
            for field, names in choices.items()
        }
        for k in range(len(members))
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
