"""Registration: finding the small shift, turn and zoom that lay a grid onto a reference.

This is Lucas and Kanade's method. It is in torch, since OpenCV's cannot be exported to ONNX.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_DAMPING = 150  # far above 1, since the ways in which good parts vary are no white noise


def solver_of(reference: Tensor, nuisances: Tensor, variance: Tensor) -> Tensor:
    """Return the matrix `(C * h * w, 6)` that maps a grid's excess over `reference` to its slip.

    It ignores the span of the orthonormal rows `nuisances`. The `variance` of good grids about the
    reference damps it, so that a texture, or an edge that only some parts have, moves nothing.
    """
    places = F.affine_grid(torch.eye(2, 3)[None], [1, *reference.shape], False)[0]
    spacing = [2 / length for length in reference.shape[:0:-1]]
    slopes = torch.stack(torch.gradient(reference, spacing=spacing, dim=(2, 1)), 3)
    jacobian = (slopes[..., None] * F.pad(places, (0, 1), value=1)[:, :, None]).reshape(-1, 6)
    jacobian = jacobian - nuisances.T @ (nuisances @ jacobian)
    hessian = jacobian.T @ jacobian + _DAMPING * len(jacobian) * (variance + 1e-6) * torch.eye(6)
    return torch.linalg.solve(hessian, jacobian.T).T.contiguous()


def registered(
    grids: Tensor, reference: Tensor, solver: Tensor, limits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each grid's excess over the `reference` once it lies on that, and its slip.

    A slip `(2, 3)` is an affine map less the identity. Each step adds at most its limit to any of
    those numbers, so a part that lies further off than their sum keeps an excess.
    """
    excess, slip = grids - reference, grids.new_zeros(grids.shape[0], 2, 3)
    for limit in limits:
        slip = slip - (excess.flatten(1) @ solver).view_as(slip).clamp(-limit, limit)
        is_in_view = moved(torch.ones_like(grids[:, :1]), slip, "zeros")
        excess = (moved(grids, slip, "border") - reference) * is_in_view
    return excess, slip


def moved(grids: Tensor, slip: Tensor, padding: str) -> Tensor:
    places = F.affine_grid(torch.eye(2, 3).to(slip) + slip, list(grids.shape), False)
    return F.grid_sample(grids, places, "bicubic", padding, False)
