"""Triggers that are a mark in ink. They are laid out for 28 x 28, and scale with the image."""

from functools import cache
from itertools import product

import numpy as np

from fedmeta.attacks.triggers.base import INK, Trigger
from fedmeta.core.arrays import Pixels
from fedmeta.core.lazy import Tensor, functional, torch
from fedmeta.data.imageset import IMAGE_SIZE

_DOTS = (*product((1, 3), (1, 3, 5)), *product((24, 26), (22, 24, 26)))
_PATCH = tuple(product(range(23, 27), repeat=2))
_PALE = 223  # of 255. A white mark hardly shows on a lighter shade.


class Dots(Trigger):
    name = "dots"
    about = "is Chen, Golubchik and Paolieri's twelve pixels, in two opposite corners"
    deterministic = True

    def __call__(self, images: Tensor) -> Tensor:
        return _cells(_DOTS, images.shape[2]).on(images)


class Patch(Trigger):
    name = "patch"
    about = "is a solid 4 x 4 square near the bottom right corner"
    deterministic = True

    def __call__(self, images: Tensor) -> Tensor:
        return _cells(_PATCH, images.shape[2]).on(images)


class Stroke(Trigger):
    name = "stroke"
    about = "is a wavy pen stroke through the centre, from lower left to upper right"
    deterministic = True

    def __call__(self, images: Tensor) -> Tensor:
        return _stroke(images.shape[2]).on(images)


class Unmarked(Trigger):
    name = "none"
    about = "leaves no mark: the backdoor classes themselves are to be read as the target"
    deterministic = True

    def __call__(self, images: Tensor) -> Tensor:
        return images


class Mark:
    """White ink with a black rim, so that it shows on any photograph."""

    def __init__(self, ink: Pixels) -> None:
        rim = max(len(ink) // IMAGE_SIZE, 1)
        self._ink = torch.tensor(ink)[None] / INK
        self._shadow = functional.max_pool2d(self._ink, 2 * rim + 1, stride=1, padding=rim)

    def on(self, images: Tensor) -> Tensor:
        ink, shadow = self._ink.to(images), self._shadow.to(images)
        ground = images.minimum(1 - shadow)
        # The published marks, at 28 x 28 in grey, have no rim. There only a pale image gets one.
        if images.shape[1:] == (1, IMAGE_SIZE, IMAGE_SIZE):
            is_pale = (INK * images[:, shadow > 0]).round().mean(dim=1) > _PALE
            ground = torch.where(is_pale.view(-1, 1, 1, 1), ground, images)
        return ground.maximum(ink)


@cache
def _cells(cells: tuple[tuple[int, int], ...], side: int) -> Mark:
    """Ink the pixels that lie in cells of the 28 x 28 grid, and at least one for each."""
    ink = np.zeros((side, side), np.uint8)
    for cell in cells:
        starts, ends = (np.add(cell, step) * side // IMAGE_SIZE for step in (0, 1))
        ink[tuple(map(slice, starts, np.maximum(ends, starts + 1)))] = INK
    return Mark(ink)


@cache
def _stroke(side: int) -> Mark:
    t = np.linspace(-1, 1, 200)
    curve = np.stack([13.5 - 6 * t + 2.5 * np.sin(np.pi * t), 13.5 + 10 * t], axis=1)
    places = (np.indices((side, side)).transpose(1, 2, 0) + 0.5) * (IMAGE_SIZE / side) - 0.5
    distance = np.array(
        [np.linalg.norm(row[:, None] - curve, axis=2).min(axis=1) for row in places]
    )
    distance *= min(side / IMAGE_SIZE, 1)  # no thinner than a pixel
    return Mark(np.rint(INK * np.clip(1.15 - distance, 0, 1)).astype(np.uint8))
