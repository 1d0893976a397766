"""Detects whether a layer is "stock": unmodified, and so safe for a fast path to replace.

A fast path reads a layer's weights and never calls the layer, so it would miss a subclass, a hook
or a replaced method. It checks on every call, since a layer can be changed at any time.
"""

from collections.abc import Callable
from inspect import isfunction
from operator import attrgetter
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules import module as torch_module

Kind = TypeVar("Kind", bound=type[nn.Module])

# For each stock class: how to read its methods, and what they were when it was defined.
_METHODS: dict[type, tuple[Callable[[type], Any], Any]] = {}


def stock(kind: Kind) -> Kind:
    """Register a class that a fast path reimplements. A change to either must be made in both."""
    names = {
        name
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
        for name, value in vars(base).items()
        if isfunction(value) and not name.startswith("__")
    }
    methods = attrgetter(*names)
    _METHODS[kind] = methods, methods(kind)
    return kind


stock(nn.Conv2d)
stock(nn.Identity)


def is_stock(layer: nn.Module, kind: type[nn.Module] | None = None) -> bool:
    """Return whether `layer` is an unmodified instance of a registered class, or of `kind`.

    Subclasses do not count, and the layer's children are not checked.
    """
    if type(layer) not in _METHODS or kind not in (None, type(layer)):
        return False
    methods, original = _METHODS[type(layer)]
    return methods(type(layer)) == original and not is_altered(layer)


def is_altered(layer: nn.Module) -> bool:
    """Return whether calling `layer` runs a hook, or a method that was set on the instance."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or any(map(callable, vars(layer).values()))
    )
