import numpy as np
import torch

from nni_nads.data.cloth import cloth
from nni_nads.data.duplicates import SIDE, near_duplicates
from nni_nads.data.pixels import conform


def test_photos_of_a_regular_weave_are_no_duplicates_but_their_exposures_are():
    photos = cloth("train")[..., None]
    photos = np.concatenate([photos, (0.7 * photos[:10]).astype(np.uint8)])
    groups = near_duplicates(torch.tensor(conform(photos, (1, SIDE, SIDE))))
    assert groups[:10] == groups[120:]
    assert len(set(groups)) > 100
