"""The adaptive space's layers, against autograd, closed forms and the plain code."""

import math
import shutil

import numpy as np
import pytest
import torch

from nni_nads.flow import AdaptiveGlow, PlainGlow
from nni_nads.flow.autoregression import CONTEXTS, Autoregression
from nni_nads.flow.fast import compiled
from nni_nads.flow.layers import PrincipalAxes
from nni_nads.flow.pixel_transforms import PIXEL_TRANSFORMS, Equalisation, PixelTransform


def choosing(**chosen):
    return lambda label, candidates: candidates[chosen.get(label.rpartition("_")[2], "zero")]()


def fitted(name, perturb):
    increasing = PIXEL_TRANSFORMS[name]().double()
    increasing.initialize(torch.rand(4000).double() ** 3)
    return perturb(increasing)


@pytest.mark.parametrize("name", PIXEL_TRANSFORMS)
def test_a_pixel_map_has_autograds_slope_and_inverts(name, perturb):
    layer = PixelTransform(fitted(name, perturb))
    x = torch.rand(5, 1, 6, 6).double().requires_grad_()
    y, log_det = layer(x)
    torch.testing.assert_close(log_det, torch.autograd.grad(y.sum(), x)[0].log().sum(1))
    torch.testing.assert_close(layer.inverse(y), x)


@pytest.mark.parametrize("name", PIXEL_TRANSFORMS)
def test_a_pixel_map_has_no_jump_and_is_finite_at_both_ends(name, perturb):
    increasing = fitted(name, perturb)
    edges = torch.arange(1, 256).double() / 256
    below, above = (increasing.value_and_slope(edges + step)[0] for step in (-1e-12, 1e-12))
    torch.testing.assert_close(below, above)
    y, log_det = PixelTransform(increasing.float())(torch.tensor([0.0, 1.0]).view(1, 1, 1, 2))
    assert y.isfinite().all() and log_det.isfinite().all()


def test_equalisation_makes_a_black_background_about_normal():
    x = (torch.randint(256, (50_000,)) * (torch.rand(50_000) < 0.4) + torch.rand(50_000)) / 256
    (increasing := Equalisation()).initialize(x)
    quantiles = increasing(x[:, None])[:, 0].quantile(torch.tensor([0.023, 0.159, 0.5, 0.841]))
    assert quantiles.tolist() == pytest.approx([-2, -1, 0, 1], abs=0.08)


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize(("given", "rows", "columns"), [(0, 4, 5), (2, 5, 3), (1, 1, 1)])
def test_an_autoregressive_step_has_autograds_jacobian_and_inverts(
    context, given, rows, columns, perturb
):
    step = perturb(Autoregression(CONTEXTS[context](given, (2, rows, columns))).double(), 0.1)
    x, kept = (2 * torch.randn(1, count, rows, columns).double() for count in (2, given))
    z, log_det = step(x, kept)
    jacobian = torch.autograd.functional.jacobian(lambda x: step(x, kept)[0], x)
    torch.testing.assert_close(log_det.sum(), jacobian.view(x.numel(), -1).slogdet().logabsdet)
    torch.testing.assert_close(step.inverse(z, kept), x)
    assert torch.equal(z, x) == (context == "zero")


def test_a_flow_with_autoregressive_steps_inverts_at_odd_sizes(perturb):
    choose = choosing(pixels="logit", scale="tanh", edge02="identity", context="masked_conv")
    flow = perturb(AdaptiveGlow((3, 11, 14), depth=2, width=4, choose=choose).double(), 0.02)
    x = torch.rand(2, 3, 11, 14).double()
    torch.testing.assert_close(flow.decode([latent.z for latent in flow.encode(x)]), x)


@pytest.mark.parametrize(("pixels", "context"), [("soft_logit", "masked_conv"), ("logit", "zero")])
def test_the_density_integrates_to_the_mass_that_decodes_to_an_image(pixels, context, perturb):
    cell = {"scale": "tanh", "edge02": "identity", "edge23": "conv_1x1"}
    choose = choosing(pixels=pixels, context=context, **cell)
    flow = AdaptiveGlow((1, 2, 2), levels=1, depth=2, width=4, choose=choose)
    flow.initialize(torch.rand(500, 1, 2, 2))
    perturb(flow, 0.05).requires_grad_(False)
    nodes, weights = (torch.tensor(a).float() for a in np.polynomial.legendre.leggauss(20))
    grid = torch.cartesian_prod(*[(nodes + 1) / 2] * 4).view(-1, 1, 2, 2)
    mass = flow(grid).exp() @ torch.cartesian_prod(*[weights / 2] * 4).prod(1)
    is_inside = ((flow.sample(20_000) - 0.5).abs() < 0.5 - 1e-6).flatten(1).all(1)
    assert 0.5 < mass.item() == pytest.approx(is_inside.float().mean().item(), abs=0.015)


def test_a_level_starts_on_the_principal_axes():
    x = torch.einsum("ij,bjhw->bihw", torch.randn(4, 4), torch.randn(300, 4, 8, 8))
    (mix := PrincipalAxes(4)).initialize(x)
    y, log_det = mix(x)
    rows = [t.movedim(1, -1).flatten(0, 2).detach().numpy() for t in (x, y)]
    np.testing.assert_allclose(np.cov(rows[1].T), np.eye(4), atol=0.02)
    assert log_det.item() == pytest.approx(-np.linalg.slogdet(np.cov(rows[0].T))[1] / 2, abs=0.02)


def test_glow_is_one_of_its_architectures(perturb):
    """But for the bias of Glow's middle convolution, the clipping, and a scaling of the logit."""
    choose = choosing(pixels="logit", scale="sigmoid", edge02="identity", edge23="conv_1x1")
    sizes = {"shape": (1, 4, 4), "levels": 1, "depth": 1, "choose": choose}
    ours, glow = AdaptiveGlow(**sizes, clips=False), PlainGlow(**sizes)
    cell, network = (f.levels[0].steps[0].coupling.network for f in (perturb(ours), glow))
    ours.load_state_dict(glow.state_dict(), strict=False)
    # The cell adds its first inner node to its second, so Glow's path is edge 03 alone.
    cell.edges[2], cell.edges[0] = cell.edges[4], cell.edges[1]
    network[0], network[2], network[4] = cell.stems[0], cell.edges[2].pointwise, cell.head
    x = torch.rand(6, 1, 4, 4)
    torch.testing.assert_close(ours(x), glow(x), atol=0.02, rtol=0)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("clipping", [[0, 1], [1], []])
def test_clipping_steps_have_autograds_jacobian_and_invert(fast, clipping, perturb):
    choose = choosing(pixels="logit", scale="tanh", edge02="identity")
    flow = AdaptiveGlow((1, 4, 6), levels=1, depth=2, width=16, choose=choose, clips=False)
    steps, x = perturb(flow, 0.05).levels[0].steps, 4 * torch.randn(1, 4, 2, 3)
    unclipped = steps(x)[0]
    for k in clipping:
        steps[k].coupling.clips = True
    if fast:
        flow.accelerate()
    y, log_det = steps(x)
    jacobian = torch.autograd.functional.jacobian(lambda x: steps(x)[0], x).view(24, 24)
    torch.testing.assert_close(log_det.sum(), jacobian.slogdet().logabsdet, atol=1e-3, rtol=0)
    torch.testing.assert_close(steps.inverse(y), x, atol=1e-3, rtol=0)
    assert torch.allclose(y, unclipped, atol=1e-3) == (not clipping)


@pytest.mark.parametrize("fast", [False, True])
def test_a_spike_changes_the_other_channels_no_more_than_a_value_of_three(fast, perturb):
    choose = choosing(pixels="logit", scale="tanh", edge02="identity")
    flow = AdaptiveGlow((1, 4, 4), levels=1, depth=1, width=16, choose=choose)
    steps, x = flow.levels[0].steps, torch.zeros(3, 4, 2, 2)
    perturb(steps[0].coupling)
    if fast:
        flow.accelerate()
    x[:, 0, 0, 0] = torch.tensor([2, 3, 1e6])
    y, _ = steps(x)
    assert not torch.equal(y[0, 2:], y[1, 2:]) and torch.equal(y[1, 2:], y[2, 2:])
    assert y[2, 0, 0, 0] == 1e6


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
@pytest.mark.parametrize("scale", ["tanh", "sigmoid"])
def test_the_kernel_runs_each_bound_and_the_dense_convolution(scale, perturb, monkeypatch):
    edges = {"edge02": "conv_1x1", "edge13": "sep_conv_3x3", "edge23": "conv_1x1"}
    choose = choosing(pixels="equalisation", scale=scale, **edges)
    flow, x = (
        perturb(AdaptiveGlow((3, 10, 8), depth=2, width=16, choose=choose), 0.03),
        torch.rand(3, 3, 10, 8),
    )

    def outcome():
        y = flow(x)
        return [y, *torch.autograd.grad(y.sum(), list(flow.parameters()), materialize_grads=True)]

    expected, calls, call = outcome(), [], compiled.Job.call
    monkeypatch.setattr(compiled.Job, "call", lambda *a: calls.append(a[1]) or call(*a))
    flow.accelerate()
    for actual, plain in zip(outcome(), expected, strict=True):
        torch.testing.assert_close(
            actual, plain, rtol=0, atol=1e-3 * plain.abs().max().item() + 1e-6
        )
    assert calls.count("steps_backward") == 2 and math.isfinite(expected[0].sum().item())
