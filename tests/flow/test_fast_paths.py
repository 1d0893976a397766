"""Every fast path against the plain code: values and gradients."""

import copy
import shutil

import pytest
import torch

from nni_nads.errors import DivergedError
from nni_nads.flow import FeatureMapFlow, Glow
from nni_nads.flow.cell import Cell
from nni_nads.flow.fast import build, compiled
from nni_nads.flow.operations import IMAGE_OPERATIONS

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")


def values_and_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    inputs = [x, *model.parameters()]
    return [y, *torch.autograd.grad(y, inputs, cotangent, materialize_grads=True)]


def assert_agree(actual, expected, tolerance=2e-4):
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, e, rtol=0, atol=tolerance * e.abs().max().item() + 1e-6)


def cell_of(choose, width=16, size=3):
    return Cell(3, 6, width, size=size, operations=IMAGE_OPERATIONS, label="cell", choose=choose)


def assert_kernel_agrees(cell, x):
    expected = values_and_gradients(cell, x)
    assert compiled.job_for(x, [cell])
    cell.fast = True
    assert_agree(values_and_gradients(cell, x), expected)
    with torch.no_grad():
        assert_agree([cell(x)], expected[:1])


@needs_compiler
@pytest.mark.parametrize("name", IMAGE_OPERATIONS)
def test_kernel_equals_each_operation(name, perturb):
    cell = perturb(cell_of(lambda label, candidates: candidates[name]()))
    x = torch.randn(3, 3, 7, 10)
    x[0, :, :5] = 1  # flat areas make ties in the max pool
    assert_kernel_agrees(cell, x)


@needs_compiler
@pytest.mark.parametrize("seed", range(12))
def test_kernel_equals_random_cells_of_random_sizes(seed, at_random, perturb):
    torch.manual_seed(seed)
    images, rows, columns = torch.randint(1, 12, (3,)).tolist()
    cell = perturb(cell_of(at_random, width=16 * (1 + seed % 3), size=(1, 3)[seed % 2]))
    assert_kernel_agrees(cell, torch.randn(images, 3, rows, columns))


@needs_compiler
@pytest.mark.parametrize("capability", ["AVX2", "DEFAULT"])
def test_kernel_for_narrower_vectors(capability, monkeypatch, perturb):
    if capability == "AVX2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("no AVX2")
    library = build.build(capability)
    monkeypatch.setattr(build, "kernel", lambda bfloat16: library)
    names = iter(["sep_conv_3x3", "max_pool_3x3", "dil_conv_5x5", "avg_pool_3x3", "skip"])
    cell = perturb(cell_of(lambda label, candidates: candidates[next(names)]()))
    assert_kernel_agrees(cell, torch.randn(2, 3, 9, 5))


def random_glow(seed, choose):
    torch.manual_seed(seed)
    shape = (1 + seed % 3, *torch.randint(4, 30, (2,)).tolist())
    flow = Glow(shape, depth=1 + seed % 3, width=16 * (1 + seed % 2), choose=choose)
    return flow, torch.rand(1 + seed % 4, *shape)


def kernel_calls(monkeypatch):
    calls, call = [], compiled.Job.call
    monkeypatch.setattr(compiled.Job, "call", lambda *a: calls.append(a[1]) or call(*a))
    return calls


@needs_compiler
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seed", range(8))
def test_kernel_equals_whole_levels(seed, threads, at_random, perturb, monkeypatch):
    flow, x = random_glow(seed, at_random)
    expected = values_and_gradients(perturb(flow, 0.02).double(), x.double())
    flow.float().accelerate()
    calls = kernel_calls(monkeypatch)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    actual = values_and_gradients(flow, x)
    assert calls.count("steps_backward") == 2
    assert_agree([a.double() for a in actual], expected, 1e-3)
    assert all(map(torch.equal, actual, values_and_gradients(flow, x)))
    with torch.no_grad():
        assert torch.equal(flow(x), actual[0])


@needs_compiler
def test_kernel_keeps_the_coupling_exact_far_into_both_tails(at_random):
    steps = Glow((16, 2, 2), levels=1, depth=1, width=16, choose=at_random).levels[0].steps
    cell, x = steps[0].coupling.network, torch.randn(1, 64, 1, 1)
    for raw in (-80, -9, -2.3, 0, 1.5, 14, 100):
        cell.head.bias.data[32:] = raw + torch.rand(32)
        cell.fast = False
        y, log_det = steps.double()(x.double())
        cell.fast = True
        fast_y, fast_log_det = steps.float()(x)
        assert_agree([fast_y[:, 32:].double()], [y[:, 32:]], 2e-6)
        torch.testing.assert_close(fast_log_det.double(), log_det, rtol=1e-6, atol=1e-5)
    cell.head.bias.data[-1] = torch.nan
    assert steps(x)[1].isnan().all()


@needs_compiler
@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="no native bfloat16")
@pytest.mark.parametrize("seed", range(6))
def test_bfloat16_kernel_errs_about_as_much_as_autocast(seed, at_random, perturb):
    def outcome(kernel, bfloat16):
        flow.accelerate(kernel=kernel)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            z = flow.encode(x)[-1].z
        weights = list(flow.parameters())
        gradients = torch.autograd.grad(z.square().sum(), weights, materialize_grads=True)
        return z, torch.cat([gradient.flatten() for gradient in gradients])

    flow, x = random_glow(seed, at_random)
    perturb(flow, 0.02)
    outcomes = outcome(False, False), outcome(False, True), outcome(True, True)
    for exact, autocast, kernel in zip(*outcomes, strict=True):
        assert 1e-5 * exact.norm() < (kernel - exact).norm() < 2 * (autocast - exact).norm()


@needs_compiler
def test_an_accelerated_flow_starts_from_the_same_actnorm(at_random):
    flow, x = random_glow(2, at_random)
    fast = copy.deepcopy(flow)
    fast.accelerate()
    for each in (flow, fast):
        each.initialize(x)
    assert flow.levels[1].steps[0].norm.shift.abs().sum() > 0
    assert_agree(fast.parameters(), list(flow.parameters()))


def test_without_a_compiler_torch_does_the_work(monkeypatch, tmp_path, caplog, at_random, perturb):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "kernel", build.kernel.__wrapped__)
    cell, x = perturb(cell_of(at_random)), torch.randn(2, 3, 4, 4)
    expected = cell(x)
    cell.fast = True
    assert torch.equal(cell(x), expected)
    assert "C++ compiler" in caplog.text


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize(("kind", "shape"), [(Glow, (3, 8, 10)), (FeatureMapFlow, (6, 3, 3))])
def test_recomputing_equals_storing(kind, shape, kernel, at_random, perturb):
    flow = perturb(kind(shape, depth=3, width=16, choose=at_random), 0.02)
    x = torch.rand(2, *shape)
    expected = values_and_gradients(flow, x)
    flow.accelerate(kernel=kernel, recompute=True)
    assert_agree(values_and_gradients(flow, x), expected, 1e-3)


def test_recomputing_stores_nothing_for_a_step(at_random):
    def stored(depth, recompute):
        flow = Glow((1, 8, 8), depth=depth, width=4, choose=at_random)
        flow.accelerate(recompute=recompute)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            flow(torch.rand(2, 1, 8, 8))
        return sum(sizes)

    assert stored(8, True) == stored(2, True)
    assert stored(8, False) > 2 * stored(2, False)


def test_a_step_that_cannot_be_repeated_is_reported(at_random, perturb):
    flow = Glow((1, 4, 4), levels=1, depth=1, width=4, choose=at_random)
    flow.accelerate(recompute=True)
    loss = flow(torch.rand(2, 1, 4, 4)).sum()
    flow.levels[0].steps[0].norm.log_scale.data += 1
    with pytest.raises(DivergedError, match="recompute"):
        loss.backward()
