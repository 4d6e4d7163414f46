"""A faint trigger over the whole image."""

from fedmeta.attacks.triggers.base import INK, Trigger
from fedmeta.core.lazy import Tensor, torch

_SHARE = 0.15


class Blend(Trigger):
    name = "blend"
    about = "is a fixed speckle over the whole image, which moves no pixel by more than 15%"
    deterministic = True

    def __call__(self, images: Tensor) -> Tensor:
        _, channels, size, _ = images.shape
        # A formula, because a generator's stream may change with a library's version.
        places = torch.arange(size * size * channels).view(size, size, channels).permute(2, 0, 1)
        # Many results lie halfway between two 8-bit levels, so they are rounded here, in float64.
        levels = (INK * images).round().double()
        speckle = (places**3 % 1009 % 2 * INK).to(levels)
        return ((1 - _SHARE) * levels + _SHARE * speckle).round().to(images) / INK
