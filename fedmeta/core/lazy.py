"""PyTorch, imported when it is first used.

Help and the checks of settings import every component's file, and PyTorch takes seconds to load.
So those files take its names from here, and use them only inside functions and annotations.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "functional", "nn", "torch"]


class _Module:
    """The standard library's `LazyLoader` is not safe with threads before Python 3.12."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # tools look for these on every object
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.nn import functional
else:
    torch, nn, functional = map(_Module, ("torch", "torch.nn", "torch.nn.functional"))
    Tensor = Any  # for annotations. A check of a value needs `torch.Tensor`.
