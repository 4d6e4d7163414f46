"""What a trigger declares, and the drawing that marks share.

Marks are laid out for 28 x 28 and scale with the image. A white mark gets a black rim, so that it
shows on any photograph. At 28 x 28 in grey the marks are the published ones, which have no rim, so
there only an image that is white around the mark gets one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedmeta.core.arrays import Pixels
from fedmeta.core.components import Component, Registry
from fedmeta.data.imageset import IMAGE_SIZE

Stamp = Callable[[Pixels], Pixels]  # (count, row, column), then any channel, to a stamped copy

INK = 255
_PALE = 223  # a white mark hardly shows on a lighter shade


class Trigger(Component, ABC):
    """A choice of `attack.trigger=`."""

    @abstractmethod
    def __call__(self, images: Pixels) -> Pixels:
        """Return a stamped copy of the images."""


TRIGGERS: Registry[Trigger] = Registry(Trigger)


@cache
def ink_cells(cells: Sequence[tuple[int, int]], side: int) -> Pixels:
    """Ink the pixels that lie in cells of the 28 x 28 grid, and at least one for each."""
    ink = np.zeros((side, side), np.uint8)
    for cell in cells:
        starts, ends = (np.add(cell, step) * side // IMAGE_SIZE for step in (0, 1))
        ink[tuple(map(slice, starts, np.maximum(ends, starts + 1)))] = INK
    return ink


def with_ink(ink: Pixels, images: Pixels) -> Pixels:
    shape = (*ink.shape, 1)[: images.ndim - 1]
    rim = max(len(ink) // IMAGE_SIZE, 1)
    near = sliding_window_view(np.pad(ink, rim), (2 * rim + 1,) * 2).max(axis=(2, 3))
    ground = np.minimum(images, INK - near.reshape(shape))
    if shape == (IMAGE_SIZE, IMAGE_SIZE):
        is_pale = images[:, near > 0].mean(axis=1) > _PALE
        ground[~is_pale] = images[~is_pale]
    inked: Pixels = np.maximum(ground, ink.reshape(shape))
    return inked
