"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight's gradient covariances."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

# So many steps each get a new basis. Plain Adam would move all entries of a weight in concert, and
# on correlated inputs that blows a deep flow up.
_FIRST_STEPS = 10
_REFRESH, _PHASE = 40, 10  # later, steps 50, 90 and so on get one
_OBSERVE = 2  # steps between updates of the covariances
_MAX_AXIS = 1024  # a weight with a longer axis keeps to plain Adam


class Soap(torch.optim.Optimizer):
    """The SOAP optimiser. Weights of equal shape are stacked and updated together, for speed."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, betas: tuple[float, float], eps: float = 1e-8
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        device = self.param_groups[0]["params"][0].device.type
        # A manual step under Lightning's mixed precision comes with autocast still on.
        with torch.no_grad(), torch.autocast(device, enabled=False):
            for group in self.param_groups:
                by_shape = defaultdict(list)
                for weight in group["params"]:
                    by_shape[weight.shape, weight.dtype].append(weight)
                for weights in by_shape.values():
                    self._move(weights, group)
        return loss

    def _move(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Move the weights that have a gradient. The others keep their values and their moments."""
        if not (used := [k for k, weight in enumerate(weights) if weight.grad is not None]):
            return
        state, lr, betas, eps = self.state[weights[0]], group["lr"], group["betas"], group["eps"]
        if not state:
            state.update(_first_state(torch.stack(weights)))
        step = state["step"] = state["step"] + 1
        moved: list[Any] = [weights[k] for k in used]
        gradient = torch.stack([weight.grad for weight in moved])
        rows = slice(None) if len(used) == len(weights) else torch.tensor(used)
        if step <= _FIRST_STEPS or step % _OBSERVE == 0:
            covariances = [covariance[rows] for covariance in state["covariances"]]
            _observe(gradient, covariances, betas[1] ** _OBSERVE)
            for covariance, observed in zip(state["covariances"], covariances, strict=True):
                covariance[rows] = observed
        if (step <= _FIRST_STEPS or step % _REFRESH == _PHASE) and state["bases"]:
            _change_basis(state)

        bases = [basis[rows] for basis in state["bases"]]
        gradient = _transformed(gradient, bases)
        mean = state["mean"][rows] = state["mean"][rows].lerp_(gradient, 1 - betas[0])
        square = state["square"][rows].lerp_(gradient.square(), 1 - betas[1])
        state["square"][rows] = square
        unbiased = (1 - betas[1] ** step) ** 0.5
        direction = mean / square.sqrt().add_(eps * unbiased)
        direction = _transformed(direction, [basis.mT for basis in bases])
        rate = lr * unbiased / (1 - betas[0] ** step)
        if decay := group.get("weight_decay"):  # as in AdamW
            torch._foreach_mul_(moved, 1 - lr * decay)
        torch._foreach_add_(moved, direction.unbind(), alpha=-rate)


def _first_state(stack: Tensor) -> dict[str, Any]:
    # A convolution's taps count as one axis.
    axes = [n for n in (stack.flatten(3) if stack.ndim == 5 else stack).shape[1:] if n > 1]
    axes = axes if max(axes, default=0) <= _MAX_AXIS else []
    return {
        "step": 0,
        "mean": torch.zeros_like(stack, memory_format=torch.contiguous_format),
        "square": torch.zeros_like(stack, memory_format=torch.contiguous_format),
        "covariances": [stack.new_zeros(len(stack), n, n) for n in axes],
        "bases": [torch.eye(n).to(stack).repeat(len(stack), 1, 1) for n in axes],
    }


def _transformed(stack: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each axis of the stacked weights by its matrix. Each product rotates the axes."""
    x = stack
    for matrix in matrices:
        x = torch.bmm(x.reshape(*matrix.shape[:2], -1).mT, matrix)
    return x.reshape_as(stack)


def _observe(x: Tensor, covariances: Sequence[Tensor], decay: float) -> None:
    """Update the running covariance of the gradient `x` along each of its axes."""
    for covariance in covariances:
        rows = x.reshape(*covariance.shape[:2], -1)
        x = rows.mT
        covariance.baddbmm_(rows, x, beta=decay)


def _change_basis(state: dict[str, Any]) -> None:
    """Recompute the eigenbases, and move Adam's moments into them.

    The second moment keeps its total, which is shared out in proportion to the eigenvalues.
    """
    bases, square = [], state["square"].reshape(len(state["square"]), -1).sum(1, keepdim=True)
    for covariance in state["covariances"]:
        variances, axes = torch.linalg.eigh(covariance.double().nan_to_num())
        shares = normalize(variances.clamp_min(0), p=1, eps=1e-300).to(square)
        square = (square[:, :, None] * shares[:, None]).flatten(1)
        bases.append(axes.to(covariance))
    changes = [old.mT @ new for old, new in zip(state["bases"], bases, strict=True)]
    mean = _transformed(state["mean"], changes)
    # Where the prediction is too small, the floor keeps a step within the learning rate.
    state.update(bases=bases, mean=mean, square=square.view_as(mean).maximum(mean.square()))
