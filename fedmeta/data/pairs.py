"""Batches of augmented pairs, from which a matching network learns with few classes."""

import math
from collections.abc import Sequence

import numpy as np

from fedmeta.arrays import Floats, Pixels, Rng
from fedmeta.data.augment import spliced, warped
from fedmeta.data.episodes import ROTATIONS, Examples, take, to_floats

# A client with this many characters splices half of its classes; one with fewer, more.
_HALF_SPLICED_AT = 25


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
