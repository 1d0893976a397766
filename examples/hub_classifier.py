"""NADS on NAS-Bench-201 from NNI's hub, with NNI's stock classifier, on scikit-learn's digits.

For a classifier, the likelihood in WAIC is that of the label, log p(y | x, a).
"""

import torch
from nni.nas.evaluator.pytorch import Classification, DataLoader
from nni.nas.experiment import NasExperiment
from nni.nas.hub.pytorch import NasBench201
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset, random_split

from nni_nads import NADS


def search(epochs: int = 3) -> NADS:
    digits = load_digits()
    images = torch.tensor(digits.images / 16).float()[:, None].expand(-1, 3, -1, -1)
    training, validation = random_split(
        TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2]
    )
    evaluator = Classification(
        learning_rate=0.01,
        num_classes=10,
        train_dataloaders=DataLoader(training, batch_size=96, shuffle=True),
        val_dataloaders=DataLoader(validation, batch_size=96),
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
    )
    strategy = NADS(samples=2, arc_learning_rate=0.1)
    space = NasBench201(stem_out_channels=8, num_modules_per_stack=1)
    experiment = NasExperiment(space, evaluator, strategy)
    experiment.run()
    experiment.stop()
    return strategy


if __name__ == "__main__":
    distribution = search().distribution
    for edge, operation in distribution.mode.items():
        print(f"{edge}: {operation} ({distribution.probabilities[edge][operation]:.0%})")
