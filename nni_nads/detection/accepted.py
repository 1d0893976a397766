"""False alarms on whole items that the user has corrected."""

import math

import torch
from torch import Tensor, nn


class Accepted(nn.Module):
    """An item that is as near to one of them as normal items are to each other scores as they do.

    That only lowers scores, so the calibration that was made without it still holds.
    """

    embeddings: Tensor
    distances: Tensor  # ascending: the quantiles of normal items' distances to their nearest
    scores: Tensor  # the same quantiles of their scores

    def __init__(self, embeddings: Tensor, distances: Tensor, scores: Tensor) -> None:
        super().__init__()
        self.register_buffer("embeddings", embeddings)
        self.register_buffer("distances", distances)
        self.register_buffer("scores", scores)

    def forward(self, embedding: Tensor, scores: Tensor) -> Tensor:
        distance = (embedding[:, None] - self.embeddings).square().sum(2).amin(1).sqrt()
        bounds = torch.where(distance[:, None] <= self.distances, self.scores, math.inf)
        return torch.minimum(scores, bounds.amin(1))
