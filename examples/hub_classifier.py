"""NADS on NAS-Bench-201 from NNI's hub, with NNI's stock classifier, on scikit-learn's digits.

For a classifier, the likelihood in WAIC is that of the label, log p(y | x, a). The ensemble learns
the digits 0 to 7, and is then also shown 8 and 9.
"""

import torch
from nni.nas.evaluator.pytorch import Classification, DataLoader
from nni.nas.experiment import NasExperiment
from nni.nas.hub.pytorch import NasBench201
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from nni_nads import NADS, Ensemble

CLASSES = 8
DIGITS = load_digits()
IMAGES = torch.tensor(DIGITS.images / 16).float()[:, None].expand(-1, 3, -1, -1)
LABELS = torch.tensor(DIGITS.target)
IS_KNOWN, IS_HELD_OUT = LABELS < CLASSES, torch.arange(len(LABELS)) % 5 == 0


def known_digits(among: torch.Tensor) -> TensorDataset:
    return TensorDataset(IMAGES[among & IS_KNOWN], LABELS[among & IS_KNOWN])


def search(epochs: int = 3) -> NADS:
    evaluator = Classification(
        learning_rate=0.01,
        num_classes=CLASSES,
        train_dataloaders=DataLoader(known_digits(~IS_HELD_OUT), batch_size=64, shuffle=True),
        val_dataloaders=DataLoader(known_digits(IS_HELD_OUT), batch_size=64),
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
    )
    strategy = NADS(samples=2, arc_learning_rate=0.1)
    space = NasBench201(stem_out_channels=8, num_modules_per_stack=1, num_labels=CLASSES)
    experiment = NasExperiment(space, evaluator, strategy)
    experiment.run()
    experiment.stop()
    return strategy


def judge(ensemble: Ensemble) -> tuple[float, float, float]:
    """The accuracy, and the mean uncertainty about known digits and about unknown ones."""
    images, labels = known_digits(IS_HELD_OUT).tensors
    known, unknown = ensemble.predict(images), ensemble.predict(IMAGES[~IS_KNOWN])
    accuracy = (known.probabilities.argmax(1) == labels).float().mean()
    return accuracy.item(), known.uncertainty.mean().item(), unknown.uncertainty.mean().item()


if __name__ == "__main__":
    strategy = search()
    accuracy, known, unknown = judge(strategy.ensemble(members=3))
    for edge, operation in strategy.distribution.mode.items():
        print(f"{edge}: {operation} ({strategy.distribution.probabilities[edge][operation]:.0%})")
    print(f"Accuracy {accuracy:.1%}. Uncertainty {known:.2f} on 0 to 7, {unknown:.2f} on 8 and 9.")
