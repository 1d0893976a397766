import copy

import pytest
import torch

from nni_nads.errors import NadsError
from nni_nads.training import soap
from nni_nads.training.evaluator import DensityEstimation
from nni_nads.training.soap import Soap

BETAS = (0.9, 0.99)
SHAPES = [(), (5,), (4, 1, 1), (3, 4), (3, 4), (4, 2, 3, 3), (4, 1, 3, 3)]


def weights_of(shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def descend(optimizer, loss, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(optimizer.param_groups[0]["params"]).backward()
        optimizer.step()


def wavy(weights):
    return sum((w + w.flatten().cumsum(0).view_as(w)).sin().sum() for w in weights)


def test_it_is_adam_for_weights_that_have_no_basis():
    ours = weights_of([(), (1, 1), (2, 1025)])
    theirs = copy.deepcopy(ours)
    descend(Soap(ours, 0.01, BETAS), wavy, 30)
    descend(torch.optim.Adam(theirs, 0.01, BETAS), wavy, 30)
    torch.testing.assert_close(ours, theirs)


def test_its_first_step_is_the_orthogonal_factor_of_the_gradient():
    """Adam's would be the signs, whose norm grows with the size where the entries agree."""
    (weight,), gradient = weights_of([(4, 4)]), 1 + 0.3 * torch.randn(4, 4).double()
    before, (left, _, right) = weight.detach().clone(), torch.linalg.svd(gradient)
    descend(Soap([weight], 0.01, BETAS), lambda weights: (weights[0] * gradient).sum(), 1)
    torch.testing.assert_close((before - weight) / 0.01, left @ right, atol=1e-3, rtol=0)


def test_a_convolution_turns_as_einsum_turns_it():
    stack = torch.randn(2, 4, 5, 3, 3)
    bases = [torch.randn(2, n, n) for n in (4, 5, 9)]
    expected = torch.einsum("nabc,nai,nbj,nck->nijk", stack.flatten(3), *bases)
    torch.testing.assert_close(
        soap._transformed(stack, bases).flatten(3), expected, atol=1e-4, rtol=0
    )


def test_it_regresses_on_correlated_inputs_where_adam_lags():
    mixing = torch.logspace(0, -2, 12)[:, None] * torch.linalg.qr(torch.randn(12, 12)).Q
    truth, errors = torch.randn(12, 3), {}

    def loss(weights):
        x = torch.randn(16, 12) @ mixing
        return (x @ (weights[0] - truth)).square().mean()

    for kind in (Soap, torch.optim.Adam):
        weight = torch.zeros(12, 3, requires_grad=True)
        descend(kind([weight], 0.05, BETAS), loss, 300)
        errors[kind] = (weight - truth).norm()
    assert errors[Soap] < 0.3 * errors[torch.optim.Adam]


def test_weights_of_one_shape_stay_independent_and_unused_ones_stay_put():
    together = weights_of([(3, 4)] * 3)
    alone, unused = copy.deepcopy(together[:1]), together[2].clone()
    descend(Soap(together, 0.01, BETAS), lambda weights: wavy(weights[:2]), 60)
    descend(Soap(alone, 0.01, BETAS), wavy, 60)
    torch.testing.assert_close(together[0], alone[0])
    assert torch.equal(together[2], unused)


def test_a_weight_rests_while_it_has_no_gradient_as_under_adam():
    optimizer = Soap(weights := weights_of([(3, 4)] * 2), 0.01, BETAS)
    descend(optimizer, wavy, 15)
    before = copy.deepcopy(weights)
    descend(optimizer, lambda weights: wavy(weights[1:]), 45)
    assert torch.equal(weights[0], before[0]) and not torch.equal(weights[1], before[1])


@pytest.mark.parametrize("name", ["soap", "adam"])
def test_convolutions_alone_decay_and_as_in_adamw(name):
    module = DensityEstimation(0.01, optimizer=name, weight_decay=0.5)
    module.set_model(ours := torch.nn.Conv2d(1025, 1, 1).double())  # too wide to have a basis
    theirs = copy.deepcopy(ours)
    groups = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, 0.01, BETAS, weight_decay=0.5)
    for layer, optimizer in ((ours, module.configure_optimizers()), (theirs, adamw)):
        descend(optimizer, lambda _, layer=layer: wavy(layer.parameters()), 9)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_stored_state_goes_on_exactly(tmp_path):
    first = Soap(weights := weights_of(SHAPES), 0.01, BETAS)
    descend(first, wavy, 25)
    torch.save(first.state_dict(), tmp_path / "state")
    second = Soap(resumed := copy.deepcopy(weights), 0.5, BETAS)
    second.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    for optimizer in (first, second):
        descend(optimizer, wavy, 40)
    assert all(map(torch.equal, weights, resumed))


def test_an_unknown_optimizer_is_named():
    with pytest.raises(NadsError, match="'sgd'"):
        DensityEstimation(optimizer="sgd")
