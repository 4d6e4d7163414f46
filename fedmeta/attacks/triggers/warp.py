"""A trigger that adds nothing to an image, after WaNet (Nguyen and Tran, 2021)."""

from functools import cache

import numpy as np

from fedmeta.attacks.triggers.base import INK, Trigger
from fedmeta.core.arrays import Floats, Pixels

_GRID = 4  # control points along each side
_MOVE = 0.05  # of the side, on average along each axis


class Warp(Trigger):
    name = "warp"
    about = "bends the image by a fixed, smooth field"

    def __call__(self, images: Pixels) -> Pixels:
        from scipy.ndimage import map_coordinates

        places, planes = _places(images.shape[1]), np.moveaxis(images, (1, 2), (-2, -1))
        bent = np.empty(planes.shape, np.float32)
        for each in np.ndindex(planes.shape[:-2]):
            map_coordinates(planes[each], places, bent[each], order=1, mode="nearest")
        rounded: Pixels = np.rint(bent).clip(0, INK).astype(np.uint8)
        return np.ascontiguousarray(np.moveaxis(rounded, (-2, -1), (1, 2)))


@cache
def _places(side: int) -> Floats:
    """Return where each pixel is read from, of shape (2, side, side)."""
    from scipy.ndimage import zoom

    # A formula, because a generator's stream may change with NumPy's version.
    control = (np.arange(2 * _GRID**2) + 11) ** 3 % 101 / 50 - 1
    control = control.reshape(2, _GRID, _GRID) * (_MOVE * side / np.abs(control).mean())
    field = np.stack([zoom(each, side / _GRID, order=3, mode="nearest") for each in control])
    places: Floats = (np.indices((side, side)) + field).astype(np.float32)
    return places
