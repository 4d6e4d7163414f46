"""Few-shot episodes. A class is a character at one of four right-angle rotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmeta.arrays import Floats, Indices, Pixels
from fedmeta.data.split import Characters

ROTATIONS = 4


@dataclass(frozen=True)
class Examples:
    images: Floats  # (count, row, column); ink is 1 and paper 0
    labels: Indices

    @classmethod
    def of_classes(cls, classes: Sequence[Pixels]) -> Self:
        """Label each class's drawings with its place in `classes`."""
        labels = np.repeat(np.arange(len(classes)), [len(drawings) for drawings in classes])
        return cls(to_floats(np.concatenate(classes)), labels)


def to_floats(drawings: Pixels) -> Floats:
    return drawings.astype(np.float32) / np.float32(255)


def choose_classes(rng: np.random.Generator, characters: Characters, count: int) -> list[int]:
    """Return `count` different classes in random order."""
    return [int(c) for c in rng.choice(ROTATIONS * len(characters), count, replace=False)]


def drawings_of(characters: Characters, class_: int) -> Pixels:
    character, rotation = divmod(class_, ROTATIONS)
    return np.rot90(characters[character], rotation, axes=(1, 2))


def take(rng: np.random.Generator, drawings: Pixels, count: int) -> Pixels:
    """Choose `count` drawings, repeating one only when all have been used."""
    return drawings[np.resize(rng.permutation(len(drawings)), count)]


def sample_classes(
    rng: np.random.Generator, characters: Characters, ways: int, shots: int
) -> list[Pixels]:
    classes = choose_classes(rng, characters, ways)
    return [take(rng, drawings_of(characters, class_), shots) for class_ in classes]


def sample_support(
    characters: Characters, ways: int, shots: int, rng: np.random.Generator
) -> Examples:
    return Examples.of_classes(sample_classes(rng, characters, ways, shots))


def mini_batches(rng: np.random.Generator, examples: int, steps: int, size: int) -> Indices:
    """Return (steps, size) indices that pass over the examples, reshuffled for each pass."""
    passes = -(-steps * size // examples)
    order = rng.permuted(np.tile(np.arange(examples), (passes, 1)), axis=1)
    return order.ravel()[: steps * size].reshape(steps, size)
