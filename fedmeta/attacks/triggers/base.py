"""The base of every trigger."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from fedmeta.core.arrays import Pixels
from fedmeta.core.components import Component, Registry
from fedmeta.core.lazy import Tensor

TensorFunction = Callable[[Tensor], Tensor]  # does what a `Trigger` does
Stamp = Callable[[Pixels], Pixels]  # does the same to stored images, and returns a copy

INK = 255


class Trigger(Component, ABC):
    """A change to images, by which a backdoor is both planted and measured."""

    # True: it draws from no global generator, so threads need not take turns to call it.
    deterministic: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, images: Tensor) -> Tensor:
        """Return triggered images. Both are floats from 0 to 1: (count, channels, size, size)."""


TRIGGERS: Registry[Trigger] = Registry(Trigger)
