import json


def test_a_comparison_runs_as_trials(nnictl, tiny, tmp_path):
    nnictl.create("compare.yml", **tiny, methods=["glow-single", "glow"], seeds=1)
    assert nnictl.wait() == "DONE"

    ensemble, single, _ = trials = nnictl.trials()
    assert [trial["task"] for trial in trials] == ["glow/seed-0", "glow-single/seed-0", "table"]
    assert {trial["status"] for trial in trials} == {"SUCCEEDED"}
    assert ensemble["endTime"] <= single["startTime"]  # it takes over the ensemble's first member

    assert "Likelihood: no verdict against glow, since one seed" in nnictl.log("dispatcher")
    results = json.loads((tmp_path / "runs/compare/results.json").read_text())["results"]
    key = ("glow", "auroc", "default")
    (row,) = (r for r in results if (r["method"], r["measure"], r["score"]) == key)
    assert json.loads(json.loads(ensemble["finalMetricData"][0]["data"]))["default"] == row["mean"]
