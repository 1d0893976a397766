"""Training on CUDA graphs against the plain code: values and gradients."""

import copy

import pytest
import torch

from nni_nads.common import hardware
from nni_nads.flow import AdaptiveGlow, Glow, PlainGlow

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    with hardware.full_float32():
        yield calls


@pytest.fixture(params=[Glow, AdaptiveGlow, PlainGlow])
def pair(request, at_random, perturb):
    plain = perturb(request.param((3, 8, 10), depth=2, width=16, choose=at_random)).cuda()
    fast = copy.deepcopy(plain)
    fast.accelerate()
    return plain, fast


def assert_step_agrees(pair, *sizes, tolerance=2e-4):
    """Run both on a batch of each size before any gradient is taken, and then move both alike."""
    batches, results = [torch.rand(n, 3, 8, 10, device="cuda") for n in sizes], []
    for flow in pair:
        values = torch.cat([flow(x) for x in batches])
        weights = [w for w in flow.parameters() if w.requires_grad]
        with torch.autocast("cuda", enabled=False):
            found = torch.autograd.grad(values.mean(), weights, materialize_grads=True)
        results.append([values, *found])
    for expected, actual in zip(*results, strict=True):
        limit = tolerance * expected.abs().max().item() + 1e-5
        torch.testing.assert_close(actual, expected, rtol=0, atol=limit)
    for plain, fast in zip(*(flow.parameters() for flow in pair), strict=True):
        fast.data.copy_(plain.data.add_(0.003 * torch.randn_like(plain)))


def test_replays_follow_the_weights_and_the_batches(pair, replays):
    for sizes in [(4,), (4,), (4,), (4,), (3,), (4, 4), (4, 2, 4)]:
        assert_step_agrees(pair, *sizes)
    assert len(replays) == 6 * 2 * 2  # batches, levels and directions


def test_a_flow_that_changes_is_recorded_again(pair, replays):
    for _ in range(3):
        for _ in range(3):
            assert_step_agrees(pair, 4)
        for flow in pair:
            norm = flow.levels[0].steps[0].norm
            norm.shift = torch.nn.Parameter(norm.shift.detach() + 0.1)
            norm.log_scale.requires_grad_(False)
    assert len(replays) == (3 + 7) * 2  # of the level that changed, and of the other
    assert_step_agrees(copy.deepcopy(pair), 4)


def test_a_hook_runs_on_every_call(pair, replays):
    calls = []
    for _ in range(3):
        assert_step_agrees(pair, 4)
    pair[1].levels[0].steps[1].mix.register_forward_hook(lambda *_: calls.append(None))
    for _ in range(4):
        assert_step_agrees(pair, 4)
    assert len(calls) == 4


def test_autocast_has_graphs_of_its_own(pair, replays):
    for is_on in [True] * 4 + [False] * 4:
        with torch.autocast("cuda", torch.bfloat16, enabled=is_on):
            assert_step_agrees(pair, 4, tolerance=0.03 if is_on else 2e-4)
    assert len(replays) == 4 * 2 * 2
