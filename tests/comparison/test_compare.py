import csv
import json
import math
import re
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nni_nads import NadsError
from nni_nads.comparison import figures
from nni_nads.comparison.entries import compare
from nni_nads.comparison.grid import Comparison, Entry
from nni_nads.comparison.methods import METHODS
from nni_nads.comparison.table import write_table
from nni_nads.estimator import Detector
from nni_nads.pipeline.stages import fit
from nni_nads.run.folder import Run

pytestmark = pytest.mark.usefixtures("no_tensorboard_pictures")

METHODS_RUN = ["nads", "darts-single", "darts", "uniform"]
T_OF_ONE_DEGREE = 12.7062047  # from a table of Student's distribution


def parsed(values, **changes):
    return Comparison.parse(values | changes, Path.cwd())


def flags(values):
    return [word for key, value in values.items() for word in (f"--{key}".replace("_", "-"), value)]


def read(path):
    return json.loads(path.read_text())


def tables_in(markdown):
    """Each table's cells, by method and heading."""
    tables = []
    for part in markdown.split("\n\n"):
        if part.startswith("|"):
            heading, _, *rows = (re.split(r" +\| +", line[2:-2]) for line in part.splitlines())
            tables.append({r[0]: dict(zip(heading, r, strict=False)) for r in rows})
    return tables


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    values = small | {"out": tmp_path_factory.mktemp("compare"), "methods": METHODS_RUN, "seeds": 2}
    compare(parsed(values))
    return values


def test_the_table_holds_the_runs_means_and_intervals(finished):
    out = finished["out"]

    def aurocs(method):
        runs = [read(out / method / f"seed-{seed}/metrics.json") for seed in (0, 1)]
        return [run["outliers"]["digits:test@2-4"]["waic"]["auroc"] for run in runs]

    uniform, first = aurocs("uniform"), aurocs("nads")
    gaps = [a - b for a, b in zip(uniform, first, strict=True)]
    expected = {
        "mean": statistics.mean(uniform),
        "margin": T_OF_ONE_DEGREE * statistics.stdev(uniform) / 2**0.5,
        "difference": statistics.mean(gaps),
        "difference_margin": T_OF_ONE_DEGREE * statistics.stdev(gaps) / 2**0.5,
    }
    assert all(expected.values())
    as_csv = csv.DictReader((out / "results.csv").read_text().splitlines())
    for rows in read(out / "results.json")["results"], as_csv:
        key = ("uniform", "auroc", "waic")
        (row,) = (r for r in rows if (r["method"], r["measure"], r["score"]) == key)
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-4)

    text = (out / "results.md").read_text()
    main, of_outliers, _ = tables = tables_in(text)
    assert all(list(table) == METHODS_RUN and len(table["nads"]) <= 5 for table in tables)
    assert "## Outliers: digits:test@2-4 (development pair)" in text
    cell = f"{expected['mean']:.4f} ± {expected['margin']:.4f}"
    assert of_outliers["uniform"]["AUROC of waic"] == cell
    runs = [read(out / f"darts/seed-{seed}/metrics.json") for seed in (0, 1)]
    bits = statistics.mean(run["views"]["pixels"]["test_bits_per_dim"] for run in runs)
    assert main["darts"]["bits/dim"].startswith(f"{bits:.3f} ± ")
    assert np.asarray(Image.open(out / "results.png")).std() > 10


def with_figures(finished, folder, **methods):
    """Copies of one run, for each method and seed, with these bits per dimension and AUROCs."""
    runs = []
    for method, seeds in methods.items():
        for seed, (bits, auroc) in enumerate(seeds):
            runs.append(run := folder / method / f"seed-{seed}")
            run.mkdir(parents=True)
            source = finished["out"] / "nads/seed-0"
            shutil.copy(source / "plan.json", run)
            record, metrics = read(source / "run.json"), read(source / "metrics.json")
            record["settings"] |= {"seed": seed, "bits": 4 if method == "coarse" else 8}
            metrics["views"]["pixels"]["test_bits_per_dim"] = bits
            metrics["outliers"][finished["outliers"]]["default"]["auroc"] = auroc
            (run / "run.json").write_text(json.dumps(record))
            (run / "metrics.json").write_text(json.dumps(metrics))
    return write_table(runs, folder).split("\n\n")[1:3]


def test_a_verdict_claims_only_what_the_seeds_bear_out(finished, tmp_path):
    likelihood, detection = with_figures(
        finished,
        tmp_path,
        nads=[(2.0, 0.80), (3.0, 0.70), (4.0, 0.90)],
        darts=[(2.4, 0.91), (3.5, 0.80), (4.6, 0.99)],
        uniform=[(2.1, 0.79), (3.5, 0.60), (4.9, 0.89)],  # behind with each seed, but unevenly
        lone=[(9.0, 0.10)],
        coarse=[(1.0, 0.80), (2.0, 0.70), (3.0, 0.90)],  # fewer bits, since its pixels have fewer
    )
    # Student's t for two degrees of freedom is 4.303, and 4.303 * 0.1 / sqrt(3) = 0.248.
    assert likelihood == (
        "Likelihood: nads beats darts by 0.500 ± 0.248 bits/dim; the seeds do not tell nads from "
        "uniform; no verdict against lone, since one seed may be chance."
    )
    assert detection == (
        "Detection: nads loses to darts by 0.1000 ± 0.0248 AUROC; the seeds do not tell nads from "
        "uniform or coarse; no verdict against lone, since one seed may be chance."
    )


def test_methods_share_their_splits_and_their_curves_overlay(finished):
    out = finished["out"]
    splits = [read(out / m / "seed-0/plan.json")["validation"] for m in METHODS_RUN]
    assert splits == [splits[0]] * 4 != [read(out / "nads/seed-1/plan.json")["validation"]] * 4
    nads, darts = (
        EventAccumulator(str(out / method / "seed-0/tensorboard/search/pixels")).Reload()
        for method in ("nads", "darts")
    )
    assert set(darts.Tags()["scalars"]) == set(nads.Tags()["scalars"])
    # A few steps leave DARTS nearly where it starts, with equal odds for a choice's candidates.
    choices = read(out / "darts/seed-0/search/pixels.json")["distribution"]
    uniform = statistics.mean(math.log(len(choice["values"])) for choice in choices.values())
    assert darts.Scalars("2_search/entropy_nats")[0].value == pytest.approx(uniform, abs=0.03)


def test_the_figures_of_a_comparison_show_each_method_in_the_roc_curves(finished, monkeypatch):
    drawn = []
    monkeypatch.setattr(figures, "png", lambda picture: drawn.append(picture) or bytes(12))
    monkeypatch.setattr(figures, "pdf", lambda _: b"")
    monkeypatch.setattr(figures, "write_bytes", lambda *_: None)
    paths = figures.write_figures(out := finished["out"], out / "figures")
    names = [path.stem for path in paths if path.suffix == ".png"]
    roc = drawn[names.index("roc-and-pr-waic")].axes[0]

    def auroc(method, score):
        metrics = read(out / method / "seed-0/metrics.json")
        return metrics["outliers"][finished["outliers"]][score]["auroc"]

    expected = {
        "waic, this run": auroc("nads", "waic"),
        "likelihood alone": auroc("nads", "likelihood"),
    }
    expected |= {method: auroc(method, "waic") for method in METHODS_RUN[1:]}
    areas = {
        line.get_label().rpartition(" (")[0].strip(): np.trapezoid(*line.get_data()[::-1])
        for line in roc.lines
    }
    assert areas == pytest.approx(expected, abs=1e-3)


def test_a_single_model_is_what_it_would_be_if_trained_alone(finished, tmp_path):
    inherited = parsed(finished).run(Entry("darts-single", 1))
    assert not (inherited.tensorboard / "member-0").exists()
    alone = fit(Run(inherited.settings.model_copy(update={"out": str(tmp_path)})))
    assert alone["outliers"] == read(inherited.metrics_file)["outliers"]


def test_the_command_resumes_and_refuses_other_settings(finished, nads, tmp_path):
    values = finished | {"out": tmp_path / "copy", "methods": ",".join(METHODS_RUN)}
    shutil.copytree(finished["out"], out := values["out"])
    shutil.rmtree(out / "uniform/seed-1")
    before = (kept := out / "nads/seed-1/metrics.json").stat().st_mtime_ns
    code, printed, _ = nads("compare", values.pop("data"), *flags(values))
    assert code == 0 and kept.stat().st_mtime_ns == before
    assert (out / "results.md").read_text() == (finished["out"] / "results.md").read_text()
    assert printed.startswith("Likelihood: ") and len(tables_in(printed)) == 1
    assert str(out / "results.png") in printed

    code, _, error = nads("compare", finished["data"], *flags(values | {"width": 32}))
    assert code == 1 and "width=16" in error


def test_finished_run_folders(finished, nads, tmp_path):
    def copy(source, name):
        return shutil.copytree(finished["out"] / source, tmp_path / name)

    a, b, c = copy("nads/seed-0", "a"), copy("nads/seed-1", "b"), copy("darts/seed-0", "c")
    code, printed, _ = nads("compare", a, b, c, "--out", tmp_path / "table")
    assert code == 0 and "over 2 seeds, with 95% intervals; strategy=darts has 1." in printed

    with pytest.raises(NadsError, match="repeats seed 0"):
        write_table([a, a], tmp_path)
    (c / "plan.json").write_text(json.dumps(read(c / "plan.json") | {"fingerprint": "other"}))
    with pytest.raises(NadsError, match="do not compare"):
        write_table([a, c], tmp_path)
    (b / "metrics.json").unlink()
    with pytest.raises(NadsError, match="has not finished"):
        write_table([a, b], tmp_path)


def test_a_users_text_stays_text(finished, tmp_path):
    run = shutil.copytree(finished["out"] / "nads/seed-0", tmp_path / "=1|<b>" / "seed-0")
    assert r"| =1\|\<b\> |" in write_table([run], tmp_path)
    assert (tmp_path / "results.csv").read_text().splitlines()[1].startswith("'=1|<b>,")


def test_variants_change_a_method_or_add_one(small, tmp_path):
    variants = {"darts": {"arc-learning-rate": 0.5}, "wide": {"width": 48}}
    comparison = parsed(small, out=tmp_path, variants=variants, seed=7, arc_learning_rate=0.2)
    settings = {e.method: comparison.run(e).settings for e in comparison.entries}
    searches = {n for n, m in METHODS.items() if not m.is_classifier}
    assert settings.keys() == {"wide"} | searches - {"fixed"}
    assert {entry.seed for entry in comparison.entries} == {7, 8, 9}
    assert [settings[m].arc_learning_rate for m in ("nads", "darts-single")] == [0.2, 0.5]
    assert (settings["wide"].width, settings["nads-no-variance"].search_lambda) == (48, 0)


@pytest.mark.parametrize(
    ("changes", "features"),
    [({}, "none"), ({"methods": "nads,fixed"}, "auto"), ({"smallest_defect": 4}, "auto")],
)
def test_flows_on_pixels_are_compared_unless_defects_are_sought(small, tmp_path, changes, features):
    run = parsed(small, out=tmp_path, **changes).run(Entry("nads", 0))
    assert run.settings.features == features


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": "nads,drats"}, "Unknown method 'drats'"),
        ({"method": "nads"}, "Did you mean 'methods'"),
        ({"seeds": 0}, "Bad setting seeds=0"),
        ({"strategy": "darts"}, "not `strategy`"),
        ({"inliers": None, "outliers": None}, "needs the setting `outliers`"),
        ({"variants": {"../up": {}}}, "Bad setting variants"),
        ({"variants": {"mine": {"widht": 1}}}, "Did you mean 'width'"),
        ({"variants": {"mine": {"data": "digits"}}}, "which all methods share"),
        ({"variants": {"darts-single": {"width": 16}}}, "takes its settings from darts"),
        ({"auxiliary": "digits:train@9"}, "same data as the test outliers"),
    ],
)
def test_bad_settings(small, tmp_path, changes, message):
    with pytest.raises(NadsError, match=message):
        parsed(small, out=tmp_path, **changes)


def test_a_folder_in_other_use_is_refused(small, tmp_path):
    comparison = parsed(small, out=tmp_path / "mine")
    with comparison.claimed(), pytest.raises(NadsError, match="Another process"):
        compare(comparison)
    with pytest.raises(NadsError, match="not empty"):
        compare(parsed(small, out=tmp_path))


def test_a_comparison_of_the_last_release_opens_and_takes_another_seed(nads, tmp_path):
    out = shutil.copytree(Path(__file__).with_name("stored") / "format-1", tmp_path / "out")
    stored, before = read(out / "comparison.json"), read(out / "results.json")["results"]
    values = stored["settings"] | {"methods": stored["methods"], "out": out}
    text = compare(Comparison.parse(values | {"seeds": 1}, tmp_path))
    assert text.count("no verdict against fixed") == 2
    after = read(out / "results.json")["results"]
    assert {row["difference_margin"] for row in after} == {None}
    kept = [row | {"difference_margin": None} for row in before if "_nats" not in row["measure"]]
    assert all(row in after for row in kept)
    assert "over 2 seeds" in compare(Comparison.parse(values | {"seeds": 2}, tmp_path))
    assert Detector.load(out / "nads/seed-1").ensemble_.spec.recipe.name == "whole-items"
