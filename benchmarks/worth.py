"""Is the search worth it? One table of several sets' comparisons, and NADS's mean lead.

    python benchmarks/worth.py COMPARISON...

The mean lead gets two intervals: over the seeds, which says whether it would repeat on these sets,
and over the sets, which says whether it would on another. All sets need the same seeds.
"""

import argparse
from pathlib import Path

import numpy as np

from nni_nads.comparison.results import Estimate
from nni_nads.data.layouts import ALL
from nni_nads.files import read_json


def shown(mean: float, margin: float | None, sign: str = "") -> str:
    return f"{mean:{sign}.3f}" + ("" if margin is None else f" ± {margin:.3f}")


def aurocs(folder: Path) -> dict[str, dict]:
    """Each method's row of results.json."""
    rows = read_json(folder / "results.json")["results"]
    rows = [row for row in rows if (row["measure"], row["score"]) == ("auroc", "default")]
    return {row["method"]: row for row in sorted(rows, key=lambda row: row["outliers"] == ALL)}


def leads(sets: dict[str, dict[str, dict]], method: str) -> np.ndarray:
    """NADS's AUROC less the method's, with a row for each set and a column for each seed."""
    pairs = ((rows["nads"]["values"], rows[method]["values"]) for rows in sets.values())
    return np.array([[ours[seed] - theirs[seed] for seed in ours] for ours, theirs in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparisons", type=Path, nargs="+")
    sets = {folder.name: aurocs(folder) for folder in parser.parse_args().comparisons}
    first = next(iter(sets.values()))
    others = [m for m in first if m != "nads" and all(m in rows for rows in sets.values())]
    methods = ["nads", *others]

    lines = [["AUROC", *methods], ["---", *["--:"] * len(methods)]]
    for name, rows in sets.items():
        lines.append([name, *(shown(rows[m]["mean"], rows[m]["margin"]) for m in methods)])
    for over, axis in {"seeds": 0, "sets": 1}.items():
        means = (Estimate.of(leads(sets, method).mean(axis).tolist()) for method in others)
        lines.append([f"NADS's lead, over {over}", "", *(shown(*mean, "+") for mean in means)])
    for line in lines:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
