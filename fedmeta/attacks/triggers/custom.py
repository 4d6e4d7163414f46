"""Triggers as users' code meets them, which is on float tensors. Stored images are bytes."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fedmeta.attacks.triggers import base
from fedmeta.core.arrays import Pixels
from fedmeta.core.plugins import CUSTOM, Plugin
from fedmeta.data.episodes import to_floats, to_pixels

if TYPE_CHECKING:
    from torch import Tensor

TensorFunction = Callable[["Tensor"], "Tensor"]

_FORM = "a tensor of floats from 0 to 1, of shape (count, channels, size, size)"


class Trigger(ABC):
    """A change to images, by which a backdoor is both planted and measured."""

    @abstractmethod
    def __call__(self, images: "Tensor") -> "Tensor":
        """Return triggered images. Both are floats from 0 to 1: (count, channels, size, size)."""


@dataclass(frozen=True)
class TensorTrigger(Trigger):
    """Applies a stamp for stored images to tensors. The result has 8 bits, and no gradient."""

    stamp: base.Stamp

    def __call__(self, images: "Tensor") -> "Tensor":
        import torch

        from fedmeta.learning.network import as_array, as_tensor

        is_float = isinstance(images, torch.Tensor) and images.is_floating_point()
        if not (is_float and images.ndim == 4 and images.shape[1] in (1, 3)):
            raise TypeError(f"a trigger takes {_FORM}, and was given {_described(images)}")
        if not _is_in_range(images):
            raise TypeError(f"a trigger takes {_FORM}, not values up to {images.abs().max():g}")
        return as_tensor(to_floats(self.stamp(to_pixels(as_array(images))))).to(images)


class CustomTrigger(base.Trigger):
    name = CUSTOM
    about = "is your own code"

    def __init__(self, plugin: Plugin, shape: tuple[int, ...]) -> None:
        self._plugin, self._shape = plugin, shape

    def __call__(self, images: Pixels) -> Pixels:
        with self._plugin.blamed():
            return stamped_by(self._trigger, images)

    def __reduce__(self) -> tuple[type, tuple[Plugin, tuple[int, ...]]]:
        """A Ray worker builds its own, from the code that travels with the plug-in."""
        return type(self), (self._plugin, self._shape)

    @cached_property
    def _trigger(self) -> Trigger:
        """Under one seed, so that a pattern which it draws is the same wherever it is built."""
        from fedmeta.models.generator import seeded

        side, _, channels = (*self._shape, 1)[:3]
        with seeded(0):
            return self._plugin.build(Trigger, channels=channels, image_size=side)


def as_stamp(trigger: TensorFunction) -> base.Stamp:
    """Return the stamp for a trigger that an attack plants."""
    if isinstance(trigger, TensorTrigger):
        return trigger.stamp
    return partial(_stamped_for_attack, trigger)


def _stamped_for_attack(trigger: TensorFunction, images: Pixels) -> Pixels:
    try:
        return stamped_by(trigger, images)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"the `trigger` given to `poisoned` must take and return {_FORM}. It failed: {error}"
        ) from error


def stamped_by(trigger: TensorFunction, images: Pixels) -> Pixels:
    """Apply a trigger of float tensors to stored images, and round the result as those are."""
    import torch

    from fedmeta.learning.network import as_array, as_tensor
    from fedmeta.models.generator import seeded

    given = as_tensor(to_floats(images))
    with seeded(zlib.crc32(images.tobytes())), torch.no_grad():
        result = trigger(given)
    if not isinstance(result, torch.Tensor) or result.shape != given.shape:
        raise TypeError(
            f"it must return a tensor of shape {tuple(given.shape)}, not {_described(result)}"
        )
    if not _is_in_range(result):
        raise TypeError(f"it must return values from 0 to 1, not up to {result.abs().max():g}")
    return to_pixels(as_array(result))


def _is_in_range(images: "Tensor") -> bool:
    """A pattern that is added may overshoot a little. Far more means another scale, or NaN."""
    return bool(((images >= -1) & (images <= 2)).all())


def _described(images: Any) -> str:
    if not hasattr(images, "dtype"):
        return type(images).__name__
    return f"{type(images).__name__} of {images.dtype} and shape {tuple(images.shape)}"
