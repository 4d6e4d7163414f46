"""Random changes to square images, grey or in colour. What moves in from outside is 0: paper."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedmeta.arrays import Floats, Pixels, Rng
from fedmeta.data.episodes import ROTATIONS, Examples, take, to_floats

# A client with this many characters splices half of its classes; one with fewer, more.
_HALF_SPLICED_AT = 25


def shifted(rng: Rng, images: Floats, most: int) -> Floats:
    """Move each image by up to `most` whole pixels along each axis."""
    padded = np.pad(images, ((0, 0), (most, most), (most, most), (0, 0))[: images.ndim])
    windows = sliding_window_view(padded, images.shape[1:], axis=tuple(range(1, images.ndim)))
    rows, columns = rng.integers(2 * most + 1, size=(2, len(images)))
    moved: Floats = windows[np.arange(len(images)), rows, columns].reshape(images.shape)
    return moved


def warped(rng: Rng, images: Floats, distortion: float, shift: float) -> Floats:
    """Give each image an affine map: the identity +- `distortion`, and a move of +- `shift`."""
    count = len(images)
    linear = np.eye(2) + rng.uniform(-distortion, distortion, (count, 2, 2))
    moves = rng.uniform(-shift, shift, (count, 2, 1))
    return resampled(images, linear.astype(np.float32), moves.astype(np.float32))


def resampled(images: Floats, linear: Floats, moves: Floats) -> Floats:
    """Read each image bilinearly at `linear @ place + move`, with places taken from its centre.

    SciPy's `affine_transform` does this too, but for one image a call.
    """
    if images.ndim == 4:
        return np.stack([resampled(each, linear, moves) for each in np.moveaxis(images, 3, 0)], 3)
    count, side, _ = images.shape
    padded, width = np.pad(images, ((0, 0), (1, 2), (1, 2))).ravel(), side + 3
    places = linear @ _grid(side) + (moves + (side + 1) / 2)
    np.clip(places, 0, side + 1, out=places)
    whole = np.floor(places)
    down, across = (places - whole).transpose(1, 0, 2)
    corner = (whole[:, 0] * width + whole[:, 1]).astype(np.intp)
    corner += width**2 * np.arange(count)[:, None]
    top, bottom = (
        padded[row] * (1 - across) + padded[row + 1] * across for row in (corner, corner + width)
    )
    read: Floats = (top + (bottom - top) * down).reshape(images.shape)
    return read


def spliced(rng: Rng, first: Floats, second: Floats) -> Floats:
    """Join `first` to `second` along one random line near the centre, the same for all."""
    side, angle = first.shape[1], rng.uniform(0, 2 * np.pi)
    height = np.array([np.cos(angle), np.sin(angle)]) @ _grid(side)
    return np.where(
        height.reshape((side, side, 1)[: first.ndim - 1]) > rng.uniform(-2, 2), first, second
    )


def _grid(side: int) -> Floats:
    """Return every pixel's (row, column) from the centre, of shape (2, pixels)."""
    return np.indices((side, side), np.float32).reshape(2, -1) - np.float32((side - 1) / 2)


def sample_pairs(
    rng: Rng, characters: Sequence[Pixels], pairs: int, distortion: float, shift: int
) -> Examples:
    """Return two warped images of each of `pairs` classes.

    A class is a character in one of eight orientations, or two such joined along a line. The
    joined ones stand in for the variety that a client with few characters lacks. In colour there
    are four orientations, since a photograph's mirror image shows the same kind of thing.
    """
    orientations = ROTATIONS if characters[0].ndim == 4 else 2 * ROTATIONS
    classes = orientations * len(characters)
    whole = min(math.ceil(pairs * len(characters) / (len(characters) + _HALF_SPLICED_AT)), classes)

    def pair(class_: int) -> Floats:
        character, orientation = divmod(class_, orientations)
        drawings = np.rot90(
            take(rng, characters[character], 2), orientation % ROTATIONS, axes=(1, 2)
        )
        return to_floats(drawings[:, :, ::-1] if orientation >= ROTATIONS else drawings)

    drawn = [pair(class_) for class_ in rng.choice(classes, whole, replace=False)]
    while len(drawn) < pairs:
        drawn.append(spliced(rng, *map(pair, rng.choice(classes, 2, replace=False))))
    images = warped(rng, np.concatenate(drawn), distortion, shift)
    return Examples(images, np.repeat(np.arange(pairs), 2))
