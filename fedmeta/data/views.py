"""Batches of new classes, made from the few that a client has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmeta.arrays import Floats, Pixels, Rng
from fedmeta.data.augment import (
    ORIENTATIONS,
    each_oriented,
    mirrored_at_random,
    random_lines,
    shifted,
    spliced,
    tinted,
    turned_at_random,
    warped,
)
from fedmeta.data.episodes import ROTATIONS, Examples, choose_classes, drawings_of, take, to_floats

DISTORTION, SHIFT = 0.2, 2

# A client with this many characters splices half of its classes; one with fewer, more.
_HALF_SPLICED_AT = 25
# A warp blurs a drawing, and those in use are sharp. So this share is only moved by whole pixels.
_SHARP = 0.35
_TURNED, _TINT = 0.3, 0.3  # of photographs that serve as probes


@dataclass(frozen=True)
class AugmentedClasses:
    """Draws `shots` augmented images of each of `ways` classes."""

    classes: Sequence[Pixels]
    ways: int
    shots: int
    drawings: bool  # False: photographs
    rotations: int  # the classes that a photograph's class gives

    def __call__(self, rng: Rng) -> Examples:
        if self.drawings:
            batch = new_characters(rng, self.classes, self.ways, self.shots)
        else:
            ways = min(self.ways, self.rotations * len(self.classes))
            chosen = choose_classes(rng, self.classes, ways, self.rotations)
            images = [take(rng, drawings_of(self.classes, each), self.shots) for each in chosen]
            batch = Examples.of_classes(images)
        return Examples(moved(rng, batch.images, self.drawings), batch.labels)


def moved(
    rng: Rng, images: Floats, drawings: bool, distortion: float = DISTORTION, shift: int = SHIFT
) -> Floats:
    """Return another view of each image, which shows the same class."""
    if not drawings:
        return shifted(rng, mirrored_at_random(rng, images), images.shape[1] // 8, "reflect")
    views, blurred = shifted(rng, images, shift), rng.random(len(images)) >= _SHARP
    views[blurred] = warped(rng, images[blurred], distortion, shift)
    return views


def probes(rng: Rng, classes: Sequence[Pixels], count: int, drawings: bool) -> Floats:
    """Return unlabelled images that range far beyond the client's own. They are not yet moved."""
    if drawings:
        return new_characters(rng, classes, count, 1).images
    images, others = (any_images(rng, classes, number) for number in (count, count // 2))
    images[: len(others)] = spliced(images[: len(others)], others, random_lines(rng, len(others)))
    return tinted(rng, turned_at_random(rng, images, _TURNED), _TINT)


def any_images(rng: Rng, classes: Sequence[Pixels], count: int) -> Floats:
    """Draw images with replacement, from each class equally often."""
    chosen = [classes[each] for each in rng.integers(len(classes), size=count)]
    return to_floats(np.stack([images[rng.integers(len(images))] for images in chosen]))


def new_characters(rng: Rng, characters: Sequence[Pixels], ways: int, shots: int) -> Examples:
    """Return `shots` images of each of `ways` classes, in the order of their labels.

    A class is a character in one of eight orientations, or two such joined along a line. The
    joined ones stand in for the variety that a client with few characters lacks. In colour there
    are four orientations, since a photograph's mirror image shows the same kind of thing.
    """
    from fedmeta.data import kernels

    orientations = ROTATIONS if characters[0].ndim == 4 else ORIENTATIONS
    classes = orientations * len(characters)
    whole = min(math.ceil(ways * len(characters) / (len(characters) + _HALF_SPLICED_AT)), classes)
    sizes = np.array([len(each) for each in characters]).repeat(orientations)
    chosen = rng.choice(classes, whole, replace=False)
    picks, lines = kernels.plan_characters(rng, sizes, chosen, ways, shots)
    drawings = [characters[class_ // orientations][number] for class_, number in picks.tolist()]
    images = each_oriented(to_floats(np.array(drawings)), picks[:, 0] % orientations)
    joined = slice(whole * shots, ways * shots)
    images[joined] = spliced(images[joined], images[joined.stop :], lines)
    return Examples(images[: joined.stop], np.arange(ways).repeat(shots))
