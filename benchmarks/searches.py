"""Is the search worth it? Each way of choosing members, on the tables of all sets.

    python benchmarks/searches.py WORK [--half report] [--methods nads fixed] [--seeds 3]

WORK holds the tables of benchmarks/candidates.py, and the priors of benchmarks/prior.py. Each set
gets the prior that has not seen it. DARTS and the random search get the time that NADS took. A
table's members are smaller than a detector's, so benchmarks/inspection.py has the real figures.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from halves import DEVELOPMENT, HALVES
from scipy.stats import spearmanr
from tables import Table, read_tables
from worth import shown

from nni_nads import hardware, presets
from nni_nads.comparison.results import Estimate
from nni_nads.densities.spaces import find_space
from nni_nads.detection.spec import MemberSpec
from nni_nads.pipeline import prior
from nni_nads.pipeline.run import Run
from nni_nads.pipeline.search import update_prior
from nni_nads.progress import unwatched
from nni_nads.search.distribution import ArchitectureDistribution
from nni_nads.settings import Settings

Members = list[MemberSpec]


@cache
def searched(table: Table, seed: int, **changed: object) -> tuple[Members, float]:
    """With the seconds that it took."""
    maps, labels = table.maps[..., table.searched, :], table.labels
    start, count = prior.prior_of(table.plan, table.ensemble)
    with tempfile.TemporaryDirectory() as folder:
        given = Settings(out=folder, seed=seed, **changed)
        own = presets.filled(given, presets.DEFECTS, space="defects")
        ensemble = table.ensemble.model_copy(update={"settings": own})
        result = update_prior(Run(own), "table", ensemble, start, count, maps, labels, unwatched)
    mode = ArchitectureDistribution.from_json(result["distribution"]).mode
    return ensemble.members(mode, count), result["seconds"]


def nads(table: Table, seed: int) -> Members:
    return searched(table, seed)[0]


def darts(table: Table, seed: int) -> Members:
    one, three = (searched(table, 0, strategy="darts", search_steps=n)[1] for n in (1, 3))
    steps = 1 + max(0, round(2 * (searched(table, seed)[1] - one) / (three - one)))
    return searched(table, seed, strategy="darts", search_steps=steps)[0]


def fixed(table: Table, seed: int) -> Members:
    start, count = prior.prior_of(table.plan, table.ensemble)
    return table.ensemble.members(start.mode, count)


def nearest(table: Table, seed: int) -> Members:
    scale = prior.fine_scales(table.plan, table.ensemble.scales)[0]
    return [MemberSpec(scale=scale, extractor="block9", context="alone", density="memory-bank")]


def objective(table: Table, members: Members) -> float:
    return table.log_likelihood(members, table.labels, table.searched)


def random_search(table: Table, seed: int, is_timed: bool = True) -> Members:
    """NNI's random draws from the space, of which the objective keeps the best."""
    ensemble, count = table.ensemble, table.ensemble.settings.members
    space = find_space("defects")(ensemble.every_choice, count, table.maps, table.labels)
    choices = space.simplify()
    seconds = searched(table, seed)[1] if is_timed else 0.0
    end, state = time.perf_counter() + seconds, np.random.RandomState(seed)
    tried: list[tuple[float, Members]] = []
    while not tried or time.perf_counter() < end:
        drawn = {label: own.random(random_state=state) for label, own in choices.items()}
        tried.append((objective(table, members := ensemble.members(drawn, count)), members))
    return max(tried, key=lambda pair: pair[0])[1]


def one_change_away(table: Table, members: Members) -> Iterator[Members]:
    for k, member in enumerate(members):
        for field, names in table.ensemble.choices.items():
            for name in names:
                changed = table.ensemble.member(**member.model_dump() | {field: name})
                yield [*members[:k], changed, *members[k + 1 :]]


@cache
def by_real_defects(table: Table) -> Members:
    """What two changes could gain here, if the development half's real defects judged them."""
    members, worth = fixed(table, 0), partial(table.real_log_likelihood, half=DEVELOPMENT)
    for _ in range(2):
        members = max(one_change_away(table, members), key=worth)
    return members


METHODS: dict[str, Callable[[Table, int], Members]] = {
    "nads": nads,
    "nearest": nearest,
    "fixed": fixed,
    "darts": darts,
    "random": random_search,
    "uniform": partial(random_search, is_timed=False),
    "real-defects": lambda table, seed: by_real_defects(table),
}


def agreement(table: Table, half: str) -> float:
    """The rank correlation of the objective with the real AUROC, over all single members."""
    singles = [[member] for member in table.ensemble.candidates()]
    real = [table.auroc(own, *table.tested(half)) for own in singles]
    return spearmanr([objective(table, own) for own in singles], real).statistic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--half", choices=HALVES, default=DEVELOPMENT)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3, help="how many, of the search alone")
    options = parser.parse_args()
    hardware.keep_freed_memory()
    print(f"| AUROC | {' | '.join(options.methods)} | rank correlation |")
    rows = []
    for table in read_tables(options.work):
        prior.TABLE = options.work / f"priors/without-{table.name}.json"
        tested, seeds = table.tested(options.half), range(options.seeds)
        chosen = [[METHODS[name](table, seed) for seed in seeds] for name in options.methods]
        rows.append([np.mean([table.auroc(own, *tested) for own in runs]) for runs in chosen])
        cells = " | ".join(f"{value:.3f}" for value in rows[-1])
        print(f"| {table.name} | {cells} | {agreement(table, options.half):.2f} |", flush=True)
    columns = torch.tensor(rows).T
    leads = (Estimate.of((columns[0] - own).tolist()) for own in columns[1:])
    print(f"| mean | {' | '.join(f'{own.mean():.3f}' for own in columns)} | |")
    print(f"| the first's lead | | {' | '.join(shown(*own, '+') for own in leads)} | |")


if __name__ == "__main__":
    main()
