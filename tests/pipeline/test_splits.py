import json

import numpy as np
import pytest

from nni_nads import Detector, NadsError
from nni_nads.pipeline.split import split
from nni_nads.run import presets
from nni_nads.settings import Settings


@pytest.mark.parametrize(("count", "rate"), [(37, 0.05), (200, 0.01), (50_000, 0.05), (20, 0.5)])
def test_parts_are_disjoint_whole_and_enough_for_the_rate(count, rate):
    parts = split([[i] for i in range(count)], rate)
    assert sorted(item for part in parts for item in part) == list(range(count))
    assert 1 / (len(parts[2]) + 1) <= rate


def test_groups_stay_together():
    parts = split(np.arange(300).reshape(30, 10).tolist(), 0.05)
    assert sum(len({i // 10 for i in part}) for part in parts) == 30
    with pytest.raises(NadsError, match="2 subfolders"):
        split(np.arange(300).reshape(2, 150).tolist(), 0.05)


def test_too_few_items_are_refused_with_the_number_needed():
    with pytest.raises(NadsError, match="at least 117 distinct normal items"):
        Detector(false_alarm_rate=0.01, features="none").fit(np.zeros((100, 8, 8), np.uint8))


def test_duplicates_count_once_and_a_huge_set_is_sampled(tiny, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (60, 4, 4, 1), dtype=np.uint8)
    Detector(out=tmp_path, strategy="uniform", max_items=150, **tiny).fit(
        np.tile(images, (3, 1, 1, 1))
    )
    plan = json.loads((tmp_path / "plan.json").read_text())
    parts = [{i % 60 for i in plan[part]} for part in ("training", "validation", "calibration")]
    assert sum(map(len, parts)) == len(set().union(*parts)) > 50
    assert len(parts[0]) == len(plan["training"]) and len(parts[2]) == 19


def test_a_given_key_beats_the_preset_and_little_data_takes_fewer_steps():
    paper = presets.for_flows(Settings(preset="paper", width=8), "image", (3, 64, 64), 100, True)
    assert (paper.levels, paper.depth, paper.width, paper.member_steps) == (4, 32, 8, 150_000)
    few, many = (presets.for_flows(Settings(), "image", (1, 28, 28), n, True) for n in (100, 10**5))
    assert few.member_steps < many.member_steps
