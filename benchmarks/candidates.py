"""Every candidate member's maps of a set's photos, on which a search is then tried in seconds.

    python benchmarks/candidates.py ROOT WORK [--most 120] [--seed 0]

ROOT is in the MVTec layout. The maps are those that a fit's search is given, and the same of both
halves of the test photos. They go to WORK/tables, for benchmarks/prior.py and searches.py.
"""

import argparse
import math
import shutil
from pathlib import Path

import torch
from feature_store import use_store
from halves import HALVES, add_arguments, halves

from nni_nads import hardware
from nni_nads.data.reader import open_data
from nni_nads.files import write_bytes, write_json
from nni_nads.pipeline.candidates import Candidates
from nni_nads.pipeline.plan import PHOTO
from nni_nads.pipeline.prepare import prepare
from nni_nads.pipeline.run import Run
from nni_nads.pipeline.stages import open_sources
from nni_nads.pipeline.tile_cache import TileCache, numbered
from nni_nads.progress import unwatched
from nni_nads.settings import Settings
from nni_nads.tensors import serialised


@torch.no_grad()
def write_table(root: Path, by_half: dict[str, list[Path]], seed: int, out: Path) -> None:
    tested = [path for own in by_half.values() for path in own]
    run = Run(Settings(data=root / "train/good", out=out / "run", seed=seed, objective="defects"))
    with run.claimed():
        cache = prepare(run, open_sources(run), unwatched)
    assert isinstance(cache, TileCache)
    entries, source = numbered("known", range(len(tested))), open_data(list(map(str, tested)))
    wanted = cache.everything_at(cache.plan.scales)
    cache.add(entries, source.as_read(cache.plan.input.reading), wanted, unwatched)
    cache.write_listing(listing := cache.listing() | {"known": entries})
    table = Candidates(cache, cache.plan.ensembles[PHOTO], unwatched).table()
    write_bytes(out / "maps.safetensors", serialised({"maps": table}))
    is_bad = [path.parent.name != "good" for path in tested]
    of_half = [half for half, own in by_half.items() for _ in own]
    write_json(out / "items.json", {"listing": listing, "is_bad": is_bad, "half": of_half})
    shutil.rmtree(cache.folder / "tiles")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--most", type=int, default=120, help="test photos of each half")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    hardware.keep_freed_memory()
    use_store(options.work / "features")
    out = options.work / "tables" / options.root.name
    by_half = {}
    for half in HALVES:
        paths = halves(options, half)[0]
        by_half[half] = paths[:: math.ceil(len(paths) / options.most)]
    write_table(options.root, by_half, options.seed, out)


if __name__ == "__main__":
    main()
