import pytest
import torch
from nni.nas.nn.pytorch import LayerChoice
from nni.nas.space import model_context

from nni_nads.flow import Glow
from nni_nads.flow.cell import chosen_by
from search_spaces.glow import GlowSpace

SHAPE, SIZES = (1, 8, 8), {"levels": 2, "depth": 2, "width": 4}


def test_every_edge_is_a_choice_of_nine():
    choices = [m for m in GlowSpace(SHAPE, **SIZES).modules() if type(m) is LayerChoice]
    assert len({choice.label for choice in choices}) == 2 * 2 * 5
    assert {len(choice) for choice in choices} == {9}


def test_an_unknown_size_is_refused():
    with pytest.raises(TypeError, match="shared_cells"):
        GlowSpace(SHAPE, **SIZES, shared_cells=True)


def test_freeze_model_context_and_plain_torch_build_the_same_flow(perturb):
    space = perturb(GlowSpace(SHAPE, **SIZES))
    architecture = {}
    frozen = space.random(memo=architecture)
    with model_context(architecture):
        fresh = GlowSpace(SHAPE, **SIZES)
    plain = Glow(SHAPE, **SIZES, choose=chosen_by(architecture))

    x = torch.rand(2, *SHAPE)
    assert not any(isinstance(module, LayerChoice) for module in frozen.modules())
    for model in (fresh, plain):
        model.load_state_dict(space.freeze(architecture).state_dict())
        assert torch.equal(model(x), frozen(x))
