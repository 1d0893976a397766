"""A latency narrows the ensemble.

The times are a formula here, so that no test depends on a clock.
"""

import re
from functools import partial

import numpy as np
import pytest

from nni_nads import Detector, NadsError
from nni_nads.common.progress import unwatched
from nni_nads.inspection.member import wanted_by
from nni_nads.pipeline import photo_plan, planning
from nni_nads.pipeline.stages import open_sources
from nni_nads.run.folder import Run
from nni_nads.settings import Settings


def formula(spec, members):
    """Milliseconds: for reading, for each member, and for each scale's blocks of the backbone."""
    total = 2 + sum(5 * (member.scale / 224) ** 2 for member in members)
    for scale, names in wanted_by(members).items():
        blocks = max(int(name[-1]) if name.startswith("block") else 0 for name in names)
        total += blocks * (scale / 224) ** 2 * (10 if spec.precision == "int8" else 20)
    return total


@pytest.fixture
def planned(toy_backbone, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(photo_plan, "Stopwatch", lambda spec, *_: partial(formula, spec))
    np.save(data := tmp_path / "good.npy", photos(8, 0, (420, 420)))

    def plan(**settings):
        run = Run(Settings(data=data, out=tmp_path / "run", features=toy_backbone, **settings))
        run.folder.mkdir(exist_ok=True)
        run.plan_file.unlink(missing_ok=True)
        return planning.planned(run, open_sources(run), unwatched)

    return plan


@pytest.mark.cpu
def test_the_detector_keeps_the_latency_and_uses_most_of_it(planned):
    scales = []
    for budget in (35, 60, 100, 140):
        plan = planned(latency=budget)
        (scale,), slowest = wanted_by(plan.members), formula(plan.input, plan.members)
        assert 0.6 * budget < slowest < 0.85 * (budget - 3) and plan.input.tiling.finest == scale
        scales.append(scale)
    assert scales[0] < scales[1] < scales[2] <= scales[3] == 420


def test_a_generous_latency_changes_nothing(planned):
    free, generous = planned(), planned(latency=1000)
    assert generous.input == free.input
    assert generous.members == free.members


@pytest.mark.cpu
def test_a_size_and_a_precision_that_were_given_are_kept(planned):
    assert planned(latency=60, precision="float32").input.precision == "float32"
    assert list(wanted_by(planned(latency=60, size=224).members)) == [224]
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


def test_with_real_times_it_refuses_or_fits(toy_backbone, photos, spotted, caplog):
    settings = {"features": toy_backbone, "members": 2, "strategy": "fixed", "size": 168}
    with pytest.raises(NadsError, match="cannot be kept on this machine"):
        Detector(latency=0.001, **settings).fit(photos(5, 0))
    with caplog.at_level("INFO", "nni_nads"):
        detector = Detector(latency=1e6, **settings).fit(photos(5, 0))
    assert "One photo takes" in caplog.text and detector.predict(spotted(photos(1, 1))) == -1
    with pytest.raises(NadsError, match="`latency` is for photos of one product"):
        Detector(latency=50).fit(np.random.default_rng(0).normal(size=(100, 3)))
