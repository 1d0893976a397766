"""A latency narrows the space. The times are a formula here, so that no test depends on a clock."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from nni_nads import Detector, NadsError
from nni_nads.data.reader import open_data
from nni_nads.pipeline import latency, planning
from nni_nads.pipeline.run import Run
from nni_nads.pipeline.stages import open_sources
from nni_nads.progress import unwatched
from nni_nads.settings import Settings


class Formula(latency.Costs):
    def reading(self, scale):
        return 2

    def member(self, scale):
        return 5 * (scale / 224) ** 2

    def features(self, scale, names):
        blocks = max(int(name[-1]) if name.startswith("block") else 0 for name in names)
        return blocks * (scale / 224) ** 2 * (10 if self.plan.input.precision == "int8" else 20)


@pytest.fixture
def planned(toy_backbone, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "Costs", Formula)
    np.save(data := tmp_path / "good.npy", photos(8, 0))

    def plan(**settings):
        run = Run(Settings(data=data, out=tmp_path / "run", features=toy_backbone, **settings))
        return planning.new_plan(run, open_sources(run), unwatched)

    return plan


@pytest.mark.cpu
def test_the_slowest_detector_of_the_space_keeps_the_latency_and_uses_most_of_it(planned):
    scales = []
    for budget in (35, 60, 120, 250):
        plan = planned(latency=budget)
        (ensemble,), (scale,), costs = plan.ensembles.values(), plan.scales, Formula(plan, None)
        slowest = 2 + ensemble.settings.members * costs.member(scale)
        slowest += costs.features(scale, ensemble.choices["extractor"])
        assert 0.6 * budget < slowest < 0.85 * (budget - 3) and plan.input.tiling.finest == scale
        scales.append(scale)
    assert scales[0] < scales[1] < scales[2] <= scales[3] == 420


def test_a_generous_latency_changes_nothing(planned):
    free, generous = planned(), planned(latency=1000)
    assert generous.input == free.input
    assert generous.ensembles["photo"].choices == free.ensembles["photo"].choices


@pytest.mark.cpu
def test_a_size_and_a_precision_that_were_given_are_kept(planned):
    assert planned(latency=60, precision="float32").input.precision == "float32"
    assert planned(latency=60, size=224).scales == [224]
    with pytest.raises(NadsError, match="at this size"):
        planned(latency=60, size=448)


@pytest.mark.cpu
def test_a_latency_that_cannot_be_kept_is_refused_with_one_that_can(planned):
    with pytest.raises(NadsError, match="The least is about") as refused:
        planned(latency=5)
    least = int(re.search(r"about (\d+) ms", str(refused.value))[1])
    assert planned(latency=least).input.precision == "int8"
    with pytest.raises(NadsError):
        planned(latency=least - 1)


def test_the_time_that_is_told_is_of_photos_from_all_over_the_folder(photos):
    timed = []
    detector = SimpleNamespace(score=lambda source: timed.extend(source.names))
    latency.tell_latency(detector, open_data(photos(150, 0)), budget=50)
    assert sorted(set(map(int, timed))) == list(range(0, 150, 10))


def test_with_real_times_it_refuses_or_fits(toy_backbone, photos, spotted, caplog):
    settings = {"features": toy_backbone, "members": 2, "strategy": "fixed", "size": 168}
    with pytest.raises(NadsError, match="cannot be kept on this machine"):
        Detector(latency=0.001, **settings).fit(photos(5, 0))
    with caplog.at_level("INFO", "nni_nads"):
        detector = Detector(latency=1e6, **settings).fit(photos(5, 0))
    assert "One photo takes" in caplog.text and detector.predict(spotted(photos(1, 1))) == -1
    with pytest.raises(NadsError, match="`latency` is for photos of one product"):
        Detector(latency=50).fit(np.random.default_rng(0).normal(size=(100, 3)))
