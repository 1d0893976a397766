"""Members train together as the likeliest architecture, and then apart."""

import pytest
import torch

from nni_nads.common.files import read_json
from nni_nads.common.tensors import read_tensors
from nni_nads.pipeline.stages import run_stage
from nni_nads.run.folder import SEARCH, SHARED, Run
from nni_nads.settings import Settings


@pytest.fixture
def trained(tiny, tmp_path):
    def train(**settings):
        values = {"data": "digits:train@0", "objective": "likelihood", "out": tmp_path / "run"}
        run, steps = Run(Settings.parse(tiny | values | settings)), {}
        with run.claimed():
            for stage in (SEARCH, *run.members):
                run_stage(run, stage, lambda p: steps.update({p.task.split()[0]: p.total}))
        return run, [steps.get(stage) for stage in (SHARED, *run.members)]

    return train


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [17, 3, 3]),
        ({"space": "plain-glow"}, [17, 3, 3]),
        ({"space": "glow"}, [None, 20, 20]),
        ({"strategy": "uniform"}, [None, 20, 20]),
        ({"warm_start": False}, [None, 20, 20]),
    ],
    ids=str,
)
def test_each_member_gets_all_its_steps_together_or_apart(trained, settings, expected):
    assert trained(member_steps=20, search_steps=2, **settings)[1] == expected


def test_members_differ_and_go_on_from_what_they_learned_together(trained):
    run, _ = trained(member_steps=100, shared_training=0.95)
    searched, shared, *members = (
        read_json(run.result(stage, "pixels")) for stage in (SEARCH, SHARED, *run.members)
    )
    gain = searched["bits_per_dim"] - shared["held_out_bits_per_dim"]
    assert all(m["held_out_bits_per_dim"] < searched["bits_per_dim"] - gain / 2 for m in members)
    assert members[0]["member"] != members[1]["member"]
    before, after = (read_tensors(run.weights(stage, "pixels")) for stage in (SEARCH, SHARED))
    assert before.keys() == after.keys()
    head = next(name for name in before if name.endswith("head.weight"))
    assert not torch.equal(before[head], after[head])
