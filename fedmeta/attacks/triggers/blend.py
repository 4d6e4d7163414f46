"""A faint trigger over the whole image."""

import math

import numpy as np

from fedmeta.attacks.triggers.base import INK, Trigger
from fedmeta.core.arrays import Pixels

_SHARE = 0.15


class Blend(Trigger):
    name = "blend"
    about = "is a fixed speckle over the whole image, which moves no pixel by more than 15%"

    def __call__(self, images: Pixels) -> Pixels:
        # A formula, because a generator's stream may change with NumPy's version.
        shape = images.shape[1:]
        speckle = np.arange(math.prod(shape)).reshape(shape) ** 3 % 1009 % 2 * INK
        blended: Pixels = np.rint((1 - _SHARE) * images + _SHARE * speckle).astype(np.uint8)
        return blended
