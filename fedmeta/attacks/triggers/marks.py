"""Triggers that are a mark in ink."""

from functools import cache
from itertools import product

import numpy as np

from fedmeta.attacks.triggers.base import INK, Trigger, ink_cells, with_ink
from fedmeta.core.arrays import Pixels
from fedmeta.data.imageset import IMAGE_SIZE

_DOTS = (*product((1, 3), (1, 3, 5)), *product((24, 26), (22, 24, 26)))
_PATCH = tuple(product(range(23, 27), repeat=2))


class Dots(Trigger):
    name = "dots"
    about = "is Chen, Golubchik and Paolieri's twelve pixels, in two opposite corners"

    def __call__(self, images: Pixels) -> Pixels:
        return with_ink(ink_cells(_DOTS, images.shape[1]), images)


class Patch(Trigger):
    name = "patch"
    about = "is a solid 4 x 4 square near the bottom right corner"

    def __call__(self, images: Pixels) -> Pixels:
        return with_ink(ink_cells(_PATCH, images.shape[1]), images)


class Stroke(Trigger):
    name = "stroke"
    about = "is a wavy pen stroke through the centre, from lower left to upper right"

    def __call__(self, images: Pixels) -> Pixels:
        return with_ink(_stroke_ink(images.shape[1]), images)


class Unmarked(Trigger):
    name = "none"
    about = "leaves no mark: the backdoor classes themselves are to be read as the target"

    def __call__(self, images: Pixels) -> Pixels:
        return images.copy()


@cache
def _stroke_ink(side: int) -> Pixels:
    t = np.linspace(-1, 1, 200)
    curve = np.stack([13.5 - 6 * t + 2.5 * np.sin(np.pi * t), 13.5 + 10 * t], axis=1)
    places = (np.indices((side, side)).transpose(1, 2, 0) + 0.5) * (IMAGE_SIZE / side) - 0.5
    distance = np.array(
        [np.linalg.norm(row[:, None] - curve, axis=2).min(axis=1) for row in places]
    )
    distance *= min(side / IMAGE_SIZE, 1)  # no thinner than a pixel
    ink: Pixels = np.rint(INK * np.clip(1.15 - distance, 0, 1)).astype(np.uint8)
    return ink
