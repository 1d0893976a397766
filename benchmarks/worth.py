"""Is the search worth it? One table of several sets' comparisons, and NADS's mean lead.

    python benchmarks/worth.py COMPARISON...

A lead is taken on the seeds that both methods have. Its interval is over the sets.
"""

import argparse
from collections import defaultdict
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparisons", type=Path, nargs="+", help="with nads as the first method")
    sets = {folder.name: aurocs(folder) for folder in parser.parse_args().comparisons}
    methods = list(dict.fromkeys(method for rows in sets.values() for method in rows))

    lines, leads = [["AUROC", *methods], ["---", *["--:"] * len(methods)]], defaultdict(list)
    for name, rows in sets.items():
        cells = {method: shown(row["mean"], row["margin"]) for method, row in rows.items()}
        lines.append([name, *(cells.get(method, "") for method in methods)])
        for method, row in rows.items():
            if row["difference"] is not None:
                leads[method].append(-row["difference"])
    means = (shown(*Estimate.of(leads[m]), "+") if leads[m] else "" for m in methods)
    for line in [*lines, ["NADS's lead", *means]]:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
