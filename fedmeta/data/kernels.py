"""The compiled loops behind augmentation. In NumPy, each image would take several calls.

Images are (count, row, column, channel). Callers import this when they need it, since Numba is
slow to load.
"""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedmeta.arrays import Floats, Indices, Rng
from fedmeta.jit import Compiler

Lines = NDArray[np.float64]  # of (angle, height)

kernel = Compiler(Path(__file__))


@kernel
def _walk(orientation: int, side: int) -> tuple[int, int, int]:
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
        first, down, across = _walk(orientations[image], side)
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
    for image in range(count):
        for y in range(side):
            row = sources[y + moves[0, image]]
            for x in range(side):
                column = sources[x + moves[1, image]]
                if row >= 0 and column >= 0:
                    for channel in range(channels):
                        value = images[image, np.uint64(row), np.uint64(column), channel]
                        out[image, y, x, channel] = value


@kernel
def interpolate(out: Floats, images: Floats, places: Floats, moves: Floats) -> None:
    """Read bilinearly at `places + moves`, which count from a border of zeros."""
    count, side, _, channels = images.shape
    width, one, zero, last = side + 3, np.float32(1), np.float32(0), np.float32(side + 1)
    padded, flat = np.zeros(width * width, np.float32), out.reshape(count, side * side, channels)
    for image in range(count):
        move_down, move_across = moves[image, 0, 0], moves[image, 1, 0]
        for channel in range(channels):
            for y in range(side):
                for x in range(side):
                    padded[np.uint64((y + 1) * width + x + 1)] = images[image, y, x, channel]
            for pixel in range(side * side):
                row, column = (
                    places[image, 0, pixel] + move_down,
                    places[image, 1, pixel] + move_across,
                )
                # Written so that NaN, too, stays within the image.
                row = (row if row < last else last) if row > zero else zero
                column = (column if column < last else last) if column > zero else zero
                top, left = np.floor(row), np.floor(column)
                down, across = row - top, column - left
                corner = np.int64(top) * width + np.int64(left)
                upper = padded[np.uint64(corner)] * (one - across)
                upper += padded[np.uint64(corner + 1)] * across
                lower = padded[np.uint64(corner + width)] * (one - across)
                lower += padded[np.uint64(corner + width + 1)] * across
                flat[image, pixel, channel] = upper + (lower - upper) * down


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


@kernel
def _choose_drawings(rng: Rng, out: Indices, class_: int, available: int) -> None:
    """Fill rows of (class, drawing), as `choose_drawings` would."""
    order = np.arange(available)
    rng.shuffle(order)
    for shot in range(len(out)):
        out[shot, 0], out[shot, 1] = class_, order[shot % available]


@kernel
def plan_characters(
    rng: Rng, sizes: Indices, whole: Indices, ways: int, shots: int
) -> tuple[Indices, Lines]:
    """Choose the drawings of the `whole` classes, and pairs of classes for the rest of the ways.

    `sizes` counts each class's drawings. Return a (class, drawing) for each image of the batch and
    then for each partner, and the line along which each partner is joined.
    """
    joined, classes = ways - len(whole), len(sizes)
    picks = np.empty((ways + joined, shots, 2), np.int64)
    lines = np.empty((joined * shots, 2))
    for way in range(len(whole)):
        _choose_drawings(rng, picks[way], whole[way], sizes[whole[way]])
    for pair in range(joined):
        # These are the draws of NumPy's `choice(classes, 2, replace=False)`, which Numba lacks.
        first, second = int(rng.integers(0, classes - 1)), int(rng.integers(0, classes))
        if second == first:
            second = classes - 1
        if not rng.integers(0, 2):
            first, second = second, first
        _choose_drawings(rng, picks[len(whole) + pair], first, sizes[first])
        _choose_drawings(rng, picks[ways + pair], second, sizes[second])
        angle, height = rng.uniform(0, 2 * math.pi), rng.uniform(-2, 2)
        for image in range(pair * shots, (pair + 1) * shots):
            lines[image, 0], lines[image, 1] = angle, height
    return picks.reshape(-1, 2), lines
