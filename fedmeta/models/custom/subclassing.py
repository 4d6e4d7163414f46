"""Adding behaviour to a user's module, which keeps its own type and its tensors' names."""

from functools import cache
from typing import Any

from torch import nn


def mix_into(module: nn.Module, mixin: type) -> None:
    """Put the methods of `mixin` before the module's own, in place."""
    original: type = type(module)
    module.__class__ = _subclass(mixin, original)


@cache
def _subclass(mixin: type, original: type) -> type:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        """`torch.save` finds a class by its name, which this one shares with the original."""
        return _empty, (mixin, original), vars(module)

    namespace = {"__module__": original.__module__, "__reduce_ex__": reduce}
    return type(original.__name__, (mixin, original), namespace)


def _empty(mixin: type, original: type) -> object:
    return object.__new__(_subclass(mixin, original))
