"""Batches of new classes, made from the few that a client has."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmeta.core.arrays import Floats, Indices, Pixels, Rng
from fedmeta.data.augment import (
    ORIENTATIONS,
    mirrored_at_random,
    shifted,
    with_channels,
)
from fedmeta.data.episodes import ROTATIONS, Examples, choose_classes, drawings_of, take, to_floats

DISTORTION, SHIFT = 0.2, 2


class Packed(tuple[Pixels, ...]):
    """A client's characters, with the copy in one array that the kernels read.

    Pack them before drawing many batches, or each batch makes that copy again.
    """

    @classmethod
    def of(cls, characters: Sequence[Pixels]) -> "Packed":
        return characters if isinstance(characters, Packed) else cls(characters)

    @cached_property
    def pixels(self) -> Pixels:
        """(drawing, row, column, channel)."""
        side, channels = self[0].shape[1], self[0].shape[3:]
        form = np.dtype(np.uint8), (side, side, *channels)
        if not all(len(each) and (each.dtype, each.shape[1:]) == form for each in self):
            raise ValueError("each character needs a drawing, and all must be bytes of one square")
        # `np.concatenate` would hand the GIL to another thread for each character.
        joined = b"".join(np.ascontiguousarray(each).data for each in self)
        return np.frombuffer(joined, np.uint8).reshape(-1, side, side, *channels or [1])

    @cached_property
    def for_kernels(self) -> tuple[Pixels, Indices, int]:
        """The pixels, each character's first drawing among them, and the number of orientations."""
        starts = np.cumsum([0, *map(len, self)])
        return self.pixels, starts, ROTATIONS if self[0].ndim == 4 else ORIENTATIONS


@dataclass(frozen=True)
class AugmentedClasses:
    """Draws `shots` augmented images of each of `ways` classes."""

    classes: Sequence[Pixels]
    ways: int
    shots: int
    drawings: bool  # False: photographs
    rotations: int  # the classes that a photograph's class gives

    def __call__(self, rng: Rng) -> Examples:
        return self.several(rng, 1)[0]

    def several(self, rng: Rng, count: int) -> list[Examples]:
        """Return the batches of `count` calls. For drawings, one kernel makes them all."""
        if not self.drawings:
            return [self._photographs(rng) for _ in range(count)]
        from fedmeta.data import drawing_kernels

        packed, labels = self.packed, np.arange(self.ways).repeat(self.shots)
        out = np.empty((count, len(labels), *packed.pixels.shape[1:]), np.float32)
        given = *packed.for_kernels, self.shots, DISTORTION, SHIFT
        drawing_kernels.moved_characters(rng, out, *given)
        return [Examples(batch.reshape(-1, *packed[0].shape[1:]), labels) for batch in out]

    @cached_property
    def packed(self) -> Packed:
        return Packed.of(self.classes)

    def _photographs(self, rng: Rng) -> Examples:
        ways = min(self.ways, self.rotations * len(self.classes))
        chosen = choose_classes(rng, self.classes, ways, self.rotations)
        images = [take(rng, drawings_of(self.classes, each), self.shots) for each in chosen]
        batch = Examples.of_classes(images)
        return Examples(moved(rng, batch.images, drawings=False), batch.labels)


def moved(
    rng: Rng, images: Floats, drawings: bool, distortion: float = DISTORTION, shift: int = SHIFT
) -> Floats:
    """Return another view of each image, which shows the same class."""
    if not drawings:
        return shifted(rng, mirrored_at_random(rng, images), images.shape[1] // 8, "reflect")
    from fedmeta.data import drawing_kernels

    views = np.empty(images.shape, np.float32)
    drawing_kernels.move(rng, with_channels(views), with_channels(images), float(distortion), shift)
    return views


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
    from fedmeta.data import drawing_kernels

    packed = Packed.of(characters)
    out = np.empty((ways * shots, *packed.pixels.shape[1:]), np.float32)
    drawing_kernels.new_characters(rng, out, *packed.for_kernels, shots)
    return Examples(out.reshape(-1, *packed[0].shape[1:]), np.arange(ways).repeat(shots))
