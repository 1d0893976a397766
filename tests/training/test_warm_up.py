"""The first steps of a short run, which would blow a deep flow up at the full learning rate."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_image

from nni_nads import DensityEstimation
from nni_nads.flow.quantisation import dequantise
from search_spaces.glow import AdaptiveGlowSpace


@pytest.mark.parametrize(("side", "seed"), [(64, 1), (64, 2), (8, 1)])
def test_a_short_run_of_the_default_flow_on_photos_does_not_blow_up(side, seed):
    """Enlarged crops are as smooth as SVHN's images, and the few sharp ones stand out."""
    torch.manual_seed(seed)
    photo = torch.tensor(load_sample_image("china.jpg")).movedim(2, 0).float()
    crops = photo.unfold(1, side, 16).unfold(2, side, 16).flatten(1, 2).movedim(0, 1)
    crops = F.interpolate(crops[torch.randperm(len(crops))[:128]], 32, mode="bicubic").clamp(0, 255)
    images = dequantise(crops.byte(), torch.rand(crops.shape), 8)
    space = AdaptiveGlowSpace((3, 32, 32), depth=8)
    choices = space.simplify().items()
    flow = space.freeze({label: c.values[c.weights.index(max(c.weights))] for label, c in choices})
    flow.initialize(images[:32])
    flow.accelerate()
    module = DensityEstimation(1e-2, decay_steps=30, optimizer="soap")
    module.set_model(flow)
    (optimizer,), (schedule,) = module.configure_optimizers()
    for step, batch in enumerate(images.split(8), 1):
        loss = module.training_step(batch, step)
        assert loss < 2  # 10 bits a dimension, for 8 stored
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule["scheduler"].step()
