"""The compiled loops behind augmentation. In NumPy, each image would take several calls.

Images are (count, row, column, channel). Callers import this when they need it, since Numba is
slow to load.
"""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import Floats, Indices
from fedmeta.core.jit import Compiler

Lines = NDArray[np.float64]  # of (angle, height)

kernel = Compiler(Path(__file__))


@kernel
def walk(orientation: int, side: int) -> tuple[int, int, int]:
    """Return where `oriented` reads its first pixel, and its steps down and across."""
    is_mirrored, turns = orientation >= 4, orientation % 4
    down, across = (1, side) if turns % 2 else (side, 1)
    first = 0
    if turns in (1, 2):
        first, down = first + (side - 1) * down, -down
    if (turns > 1) != is_mirrored:
        first, across = first + (side - 1) * across, -across
    return first, down, across


@kernel
def orient(out: Floats, images: Floats, orientations: Indices) -> None:
    count, side, _, channels = images.shape
    target, source = out.reshape(-1), images.reshape(-1)
    for image in range(count):
        first, down, across = walk(orientations[image], side)
        for y in range(side):
            for channel in range(channels):
                written = (image * side + y) * side * channels + channel
                read = (image * side * side + first + y * down) * channels + channel
                for x in range(side):
                    value = source[np.uint64(read + x * across * channels)]
                    target[np.uint64(written + x * channels)] = value


@kernel
def shift(out: Floats, images: Floats, sources: Indices, moves: Indices) -> None:
    """Read each image from its corner in `moves`. `sources` gives a padded place's own, or -1."""
    count, side, _, channels = images.shape
    width, source, target = side * channels, images.reshape(-1), out.reshape(-1)
    columns = np.empty(width, np.int64)
    for image in range(count):
        for x in range(side):
            for channel in range(channels):
                columns[x * channels + channel] = sources[x + moves[1, image]] * channels + channel
        for y in range(side):
            row = sources[y + moves[0, image]]
            read, written = (image * side + row) * width, (image * side + y) * width
            for i in range(width):
                is_inside = row >= 0 and columns[i] >= 0
                value = source[np.uint64(read + columns[i])] if is_inside else np.float32(0)
                target[np.uint64(written + i)] = value


@kernel
def interpolate(out: Floats, images: Floats, places: Floats, moves: Floats) -> None:
    """Read bilinearly at `places + moves`, which count from a border of zeros."""
    count, side, _, channels = images.shape
    width, one, area = side + 3, np.float32(1), side * side
    padded, corners = np.zeros(width * width, np.float32), np.empty(area, np.uint32)
    down, across = np.empty(area, np.float32), np.empty(area, np.float32)
    source, target = images.reshape(-1), out.reshape(-1)
    for image in range(count):
        move_down, move_across = moves[image, 0, 0], moves[image, 1, 0]
        for pixel in range(area):  # a loop of its own, which can use vectors
            row = _within(places[image, 0, pixel] + move_down, side + 1)
            column = _within(places[image, 1, pixel] + move_across, side + 1)
            top, left = np.floor(row), np.floor(column)
            down[pixel], across[pixel] = row - top, column - left
            corners[pixel] = np.int32(top * np.float32(width) + left)
        for first in range(image * area * channels, image * area * channels + channels):
            for y in range(side):
                for x in range(side):
                    value = source[np.uint64(first + (y * side + x) * channels)]
                    padded[np.uint64((y + 1) * width + x + 1)] = value
            for pixel in range(area):
                corner, right = np.int64(corners[pixel]), across[pixel]
                upper = padded[np.uint64(corner)] * (one - right)
                upper += padded[np.uint64(corner + 1)] * right
                lower = padded[np.uint64(corner + width)] * (one - right)
                lower += padded[np.uint64(corner + width + 1)] * right
                target[np.uint64(first + pixel * channels)] = upper + (lower - upper) * down[pixel]


@kernel
def _within(place: np.float32, last: int) -> np.float32:
    """Clip so that NaN, too, stays within the image."""
    zero, most = np.float32(0), np.float32(last)
    place = place if place > zero else zero
    return place if place < most else most


@kernel
def splice(first: Floats, second: Floats, lines: Lines) -> None:
    """Give each of `first` its partner's pixels beyond its line."""
    count, side, _, channels = first.shape
    centre = (side - 1) / 2
    for image in range(count):
        cosine, sine, height = math.cos(lines[image, 0]), math.sin(lines[image, 0]), lines[image, 1]
        for y in range(side):
            for x in range(side):
                if cosine * (y - centre) + sine * (x - centre) <= height:
                    for channel in range(channels):
                        first[image, y, x, channel] = second[image, y, x, channel]
