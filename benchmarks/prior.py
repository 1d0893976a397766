"""Learns the search's prior from the real defects in the sets' development halves.

    python benchmarks/prior.py WORK

WORK holds the tables of benchmarks/candidates.py. WORK/priors gets all.json, which is shipped as
nni_nads/pipeline/prior.json, and for each set one that has not seen it.
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from halves import DEVELOPMENT
from scipy.stats import sem
from tables import Table, labels_of, read_tables

from nni_nads.detection.spec import MemberSpec
from nni_nads.files import write_json
from nni_nads.pipeline.prior import COARSE, FINE, Gains, fine_scales

Member = tuple[str, ...]  # a candidate for each choice, the scale first
Figure = Callable[[Table, tuple[Member, ...]], float]

# Members chosen freely from all candidates fit seven sets, and do worse on the eighth. So these
# are changed only where the sets agree: by so many standard errors of the gain.
START: list[Member] = [
    (FINE, "block9", "alone", "memory-bank", "peak"),
    (FINE, "colour", "template", "gaussian", "peak"),
    (FINE, "block7", "alone", "memory-bank", "peak"),
    (FINE, "block9", "whole-image", "memory-bank", "peak"),
    (COARSE, "block9", "position", "memory-bank", "peak"),
]
AGREEMENT = 2
# Among so many candidates, some gain on synthetic anomalies by chance. This is what a gain has to
# exceed, in nats an item.
DEPARTURE = 0.01


def specs_of(table: Table, members: tuple[Member, ...]) -> list[MemberSpec]:
    ensemble = table.ensemble
    scales = {COARSE: ensemble.scales[0], FINE: fine_scales(table.plan, ensemble.scales)[0]}
    return [
        ensemble.member(**dict(zip(ensemble.choices, (scales[scale], *rest), strict=True)))
        for scale, *rest in members
    ]


@cache
def log_likelihood(table: Table, members: tuple[Member, ...]) -> float:
    """Of the real labels, in nats an item."""
    good, bad = table.tested(DEVELOPMENT)
    labels = labels_of(good=len(good), synthetic=len(bad))
    return table.log_likelihood(specs_of(table, members), labels, np.concatenate([good, bad]))


@cache
def unforeseen(table: Table, members: tuple[Member, ...]) -> float:
    """That, less what the search will add to the prior from the synthetic anomalies.

    Those favour early blocks on every product. Only what differs by product should move a search.
    """
    synthetic = table.log_likelihood(specs_of(table, members), table.labels, table.searched)
    return log_likelihood(table, members) - table.labels.evidence * synthetic


def learn(tables: list[Table]) -> list[Gains]:
    choices, members = tables[0].ensemble.choices | {"scale": [FINE, COARSE]}, list(START)

    def changed(k: int, field: str, name: str) -> Member:
        return tuple((dict(zip(choices, members[k], strict=True)) | {field: name}).values())

    def gains(k: int, new: Member, of: Figure = log_likelihood) -> np.ndarray:
        """In each set, when member `k` gives way to `new`."""
        after, before = (
            np.array([of(table, tuple(sorted(own))) for table in tables])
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
        gain = min(gains(k, new, unforeseen).mean(), 0) - DEPARTURE
        return 0.0 if new == members[k] else round(gain, 3)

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
