"""A sequence of invertible steps that can train without storing its activations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from ..errors import DivergedError
from .layers import AffineCoupling
from .stock import is_altered, is_stock


class Chain(nn.ModuleList):
    """Runs invertible steps in order, and sums their log-determinants at each position."""

    recompute = False  # see `Flow.accelerate`

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        total = x.new_zeros(x.shape[0], *x.shape[2:])
        recomputes = self.recompute and torch.is_grad_enabled() and all(map(_can_replay, self))
        replay = None
        for step in self:
            if recomputes:
                replay = _Replay(step, replay)
                x, log_det = replay.run(x)
            else:
                x, log_det = step(x)
            total = total + log_det
        if replay is not None:
            replay.output = x.detach()
        return x, total

    def inverse(self, y: Tensor) -> Tensor:
        steps: list[Any] = list(self)
        for step in reversed(steps):
            y = step.inverse(y)
        return y


def _can_replay(layer: nn.Module) -> bool:
    """Return whether `inverse` is known to undo `layer`, and a second run has no side effects.

    That holds for a coupling with any network that has no hooks and no buffers, such as batch
    statistics.
    """
    if not is_stock(layer):
        return False
    if isinstance(layer, AffineCoupling):
        return not any(part._buffers or is_altered(part) for part in layer.modules())
    return all(map(_can_replay, layer.children()))


class _Replay:
    """Runs one step under autograd, but drops the tensors that its graph would save.

    When the backward pass asks for one, the step's input is recovered by inverting its output, and
    the step runs again. That input is the output of the previous step, which is asked next. The
    graph itself is unchanged, so gradients still reach the architecture's logits and DDP's hooks.
    """

    output: Tensor

    def __init__(self, step: Any, previous: "_Replay | None") -> None:
        self.step, self.previous = step, previous
        self.count = 0
        self.saved: dict[int, Tensor] | None = None

    def run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        device = x.device.type
        self.autocast = (
            device,
            torch.get_autocast_dtype(device),
            torch.is_autocast_enabled(device),
        )
        self.random_state, self.device_states = torch.get_rng_state(), get_device_states(x)
        self.input_needs_grad = x.requires_grad
        with saved_tensors_hooks(self._number, self._recover):
            y, log_det = self.step(x)
        self.mean_log_det = log_det.detach().mean()
        return y, log_det

    def _number(self, _: Tensor) -> int:
        self.count += 1
        return self.count - 1

    def _recover(self, number: int) -> Tensor:
        if self.saved is None:
            self.saved = self._run_again()
        return self.saved.pop(number)

    def _run_again(self) -> dict[int, Tensor]:
        saved: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> None:
            saved[len(saved)] = tensor.detach()

        with torch.no_grad(), self._as_in_first_run():
            x = self.step.inverse(self.output)
        del self.output
        if self.previous is not None:
            self.previous.output = x.detach()
        with torch.enable_grad(), self._as_in_first_run(), saved_tensors_hooks(keep, _unused):
            _, log_det = self.step(x.requires_grad_(self.input_needs_grad))
        if not torch.allclose(log_det.detach().mean(), self.mean_log_det, rtol=0.02, atol=0.02):
            raise DivergedError(
                "A step of the flow could not be inverted accurately enough to recompute it. "
                "Lower learning_rate, or set recompute to false."
            )
        return saved

    @contextmanager
    def _as_in_first_run(self) -> Iterator[None]:
        """Restore the first run's autocast setting and random state, which dropout depends on."""
        devices, states = self.device_states
        with torch.random.fork_rng(devices), torch.autocast(*self.autocast):
            torch.set_rng_state(self.random_state)
            set_device_states(devices, states)
            yield


def _unused(_: None) -> Tensor:
    raise AssertionError("The second run's graph is never differentiated.")
