"""A trigger that adds nothing to an image, after WaNet (Nguyen and Tran, 2021)."""

from functools import cache

import numpy as np

from fedmeta.attacks.triggers.base import INK, Trigger
from fedmeta.core.lazy import Tensor, functional, torch

_GRID = 4  # control points along each side
_MOVE = 0.05  # of the side, on average along each axis


class Warp(Trigger):
    name = "warp"
    about = "bends the image by a fixed, smooth field"
    deterministic = True

    def __call__(self, images: Tensor) -> Tensor:
        levels = (INK * images).round().double()  # so that no machine rounds a pixel otherwise
        grid = _grid(images.shape[2]).to(levels).expand(len(images), -1, -1, -1)
        bent = functional.grid_sample(levels, grid, padding_mode="border", align_corners=True)
        return bent.to(images).round() / INK


@cache
def _grid(side: int) -> Tensor:
    """Return where each pixel is read from, as x and y from -1 to 1: (side, side, 2)."""
    from scipy.ndimage import zoom

    # A formula, because a generator's stream may change with NumPy's version.
    control = (np.arange(2 * _GRID**2) + 11) ** 3 % 101 / 50 - 1
    control = control.reshape(2, _GRID, _GRID) * (_MOVE * side / np.abs(control).mean())
    field = np.stack([zoom(each, side / _GRID, order=3, mode="nearest") for each in control])
    rows, columns = torch.tensor(np.indices((side, side)) + field).float().double()
    return torch.stack([columns, rows], dim=2) * (2 / (side - 1)) - 1
