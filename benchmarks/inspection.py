"""`nads compare` on one half of an inspection set's test photos. It resumes.

    python benchmarks/inspection.py ROOT WORK [--half report] [--methods nads fixed] [--seeds 3]

ROOT is in the MVTec layout. WORK holds the priors of benchmarks/prior.py, and the set gets the one
that has not seen it. WORK also keeps the backbone's features and the tables' maps, so the times
are not those of a fit.
"""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from feature_store import use_store
from halves import DEVELOPMENT, HALVES, Part, add_arguments, halves

from nni_nads import hardware
from nni_nads.comparison.entries import compare
from nni_nads.comparison.grid import Comparison, Entry
from nni_nads.extractors.alignment import Alignment
from nni_nads.files import write_bytes
from nni_nads.pipeline import fitting, prior
from nni_nads.pipeline.run import Run
from nni_nads.tensors import read_tensors, serialised

VARIANTS = ("normal", "known", "latency")


class OneCache(Comparison):
    """All methods of a seed look at the same photos, and try the same densities."""

    def run(self, entry: Entry) -> Run:
        run = super().run(entry)
        run.cache = self.folder / f".cache-{entry.seed}"
        return run


def link(target: Path, source: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.exists() and not target.exists():
        target.symlink_to(source.resolve())


def half_as_a_set(options: argparse.Namespace, tested: list[Path]) -> Path:
    root = options.work / "sets" / f"{options.root.name}-{options.half}"
    for path in [options.root / "train", options.root / "ground_truth", *tested]:
        link(root / path.relative_to(options.root), path)
    return root


def known_defects(options: argparse.Namespace, parts: list[Part], name: str) -> Path:
    """One photo of each of some defective parts of the other half."""
    folder, rng = options.work / "sets" / name, np.random.default_rng(0)
    for k in rng.permutation(len(parts))[: options.known]:
        path = parts[k][rng.integers(len(parts[k]))]
        link(folder / path.name, path)
    return folder


def data_of(options: argparse.Namespace, name: str) -> dict[str, Any]:
    tested, others = halves(options, options.half)
    known = {"defects": known_defects(options, others, name)} if options.known else {}
    return {"data": half_as_a_set(options, tested), **known}


def reuse_maps(table: Path, comparison: Path) -> None:
    """A table's are those of the first seed. What it calls known are its test photos."""
    for path in table.glob("run/cache/maps/*"):
        maps = {k: own for k, own in read_tensors(path).items() if not k.startswith("known")}
        write_bytes(comparison / ".cache-0/maps" / path.name, serialised(maps))


def choose_nothing_by_the_photos() -> None:
    """No alignment, and the template's weight that is best for all eight sets."""
    Alignment.fit = lambda _: None
    fitting._WEIGHTS = (1.0, 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--half", choices=HALVES, default=DEVELOPMENT)
    parser.add_argument("--methods", nargs="+", default=["nads", "fixed"])
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--normal", type=int, help="fit on only so many good photos")
    parser.add_argument("--known", type=int, help="defective parts of the other half")
    parser.add_argument("--latency", type=int, help="in milliseconds")
    parser.add_argument("--one-for-all", action="store_true", help="with --methods fixed")
    parser.add_argument("--settings", type=json.loads, default={}, help="as a JSON object")
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("nni_nads").setLevel(logging.INFO)
    hardware.keep_freed_memory()
    if not options.latency:  # which has to time the backbone itself
        use_store(options.work / "features")
    prior.TABLE = options.work / f"priors/without-{options.root.name}.json"
    if options.one_for_all:
        choose_nothing_by_the_photos()

    name = f"{options.root.name}-{options.half}" + "-one-for-all" * options.one_for_all
    name += "".join(f"-{n}-{key}" for key in VARIANTS if (n := getattr(options, key)))
    values = options.settings | data_of(options, name) | {"out": options.work / name}
    values |= {"max_items": options.normal} if options.normal else {}
    values |= {"methods": options.methods, "seeds": options.seeds, "latency": options.latency}
    if not (options.settings or options.normal or options.latency or options.one_for_all):
        reuse_maps(options.work / "tables" / options.root.name, options.work / name)
    print(compare(OneCache.parse({"features": "auto"} | values, Path.cwd())))


if __name__ == "__main__":
    main()
