"""Random changes to square images, grey or in colour."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import Floats, Indices, Rng

ORIENTATIONS = 8  # four quarter turns, and their mirror images
MIRRORED = 4  # the orientation that is mirrored and not turned
Edge = Literal["constant", "reflect"]  # what moves in from outside: paper, or the mirror image


def oriented(images: Floats, orientation: int) -> Floats:
    """Turn the images by so many quarters. From the fifth orientation on, mirror them too."""
    mirror, turns = divmod(orientation, MIRRORED)
    # For one small image, `np.rot90` spends most of its time checking its arguments.
    rows, columns = -1 if turns in (1, 2) else 1, -1 if (turns > 1) != mirror else 1
    return np.ascontiguousarray(
        (images.swapaxes(1, 2) if turns % 2 else images)[:, ::rows, ::columns]
    )


def each_oriented(images: Floats, orientations: Indices) -> Floats:
    """Give each image an orientation of its own."""
    from fedmeta.data import kernels

    out = np.empty(images.shape, np.float32)
    kernels.orient(with_channels(out), with_channels(images), orientations.reshape(len(images)))
    return out


def mirrored_at_random(rng: Rng, images: Floats) -> Floats:
    return each_oriented(images, MIRRORED * (rng.random(len(images)) < 0.5))


def shifted(rng: Rng, images: Floats, most: int, edge: Edge = "constant") -> Floats:
    """Move each image by up to `most` whole pixels along each axis."""
    from fedmeta.data import kernels

    out, moves = (
        np.empty(images.shape, np.float32),
        rng.integers(2 * most + 1, size=(2, len(images))),
    )
    sources = _padded_places(images.shape[1], most, edge)
    kernels.shift(with_channels(out), with_channels(images), sources, moves)
    return out


def turned_at_random(rng: Rng, images: Floats, share: float) -> Floats:
    """Give about `share` of the images one, two or three quarter turns."""
    turns = rng.integers(1, 4, len(images)) * (rng.random(len(images)) < share)
    return each_oriented(images, turns)


def tinted(rng: Rng, images: Floats, strength: float) -> Floats:
    """Change each photograph's contrast, brightness and colour balance."""
    each = (len(images), 1, 1, 1)[: images.ndim]
    contrast = 1 + rng.uniform(-strength, strength, each)
    light = rng.uniform(-strength, strength, each) / 2
    light = light + rng.uniform(-strength, strength, (*each[:3], *images.shape[3:])) / 4
    offset = light + (1 - contrast) * images.reshape(len(images), -1).mean(axis=1).reshape(each)
    changed: Floats = images * contrast.astype(np.float32)
    # A whole row's offsets, since NumPy is slow to repeat only three.
    changed += offset.astype(np.float32).repeat(images.shape[2], axis=2)
    return changed.clip(0, 1, out=changed)


def speckled(rng: Rng, images: Floats, share: float, most: float) -> Floats:
    """Blend about `share` of the images with uniform noise, at an opacity of up to `most`."""
    chosen, noisy = np.flatnonzero(rng.random(len(images)) < share), images.copy()
    opacity = most * rng.random((len(chosen), 1, 1, 1)[: images.ndim], np.float32)
    noise = rng.random((len(chosen), *images.shape[1:]), np.float32)
    noisy[chosen] += opacity * (noise - images[chosen])
    return noisy


def erased(rng: Rng, images: Floats, share: float) -> Floats:
    """Cover up to three small boxes in about `share` of the images, with a colour or with noise.

    This is the random erasing of Zhong and others (2020).
    """
    side, covered = images.shape[1], images.copy()
    for index in np.flatnonzero(rng.random(len(images)) < share):
        for _ in range(rng.integers(1, 4)):
            height, width = rng.integers(1, side // 4 + 1, 2)
            top, left = rng.integers(side - height + 1), rng.integers(side - width + 1)
            box = covered[index, top : top + height, left : left + width]
            if rng.random() < 0.5:
                box[...] = rng.random((height, width, 1)[: box.ndim]) < 0.5
            else:
                box[...] = rng.random(box.shape[2:])
    return covered


def random_lines(rng: Rng, count: int) -> NDArray[np.float64]:
    """Return the (angle, height) of lines near the centre."""
    return rng.uniform((0, -2), (2 * np.pi, 2), (count, 2))


def spliced(first: Floats, second: Floats, lines: NDArray[np.float64]) -> Floats:
    """Join each of `first` to its partner in `second`, along its line."""
    from fedmeta.data import kernels

    if first.shape != second.shape or len(first) != len(lines):
        raise ValueError("each image needs a partner of its shape, and a line")
    out = first.astype(np.float32, order="C")
    kernels.splice(with_channels(out), with_channels(second), lines)
    return out


def with_channels(images: Floats) -> Floats:
    """Return the images as the kernels take them, which check no bounds."""
    if images.shape[1] != images.shape[2]:
        raise ValueError(f"images must be square, and these are {images.shape[1:3]}")
    contiguous = np.ascontiguousarray(images, np.float32)
    return contiguous if images.ndim == 4 else contiguous.reshape(*images.shape, 1)


@cache
def _padded_places(side: int, most: int, edge: Edge) -> Indices:
    """Return the place that each one of a padded row comes from, or -1 for paper."""
    return np.pad(np.arange(1, side + 1), most, edge) - 1
