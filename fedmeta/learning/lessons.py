"""A lesson is a batch of images with a loss of their features, as data that an engine can read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.learning.losses import copy_loss_gradient, peer_loss_gradient
from fedmeta.learning.state import Learner
from fedmeta.models.base import Model

_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class CopyLoss:
    """Each image's unit-length features should be its row of `wanted`."""

    wanted: Floats

    def __call__(self, features: Floats) -> Floats:
        return copy_loss_gradient(features, self.wanted)


@dataclass(frozen=True)
class PeerLoss:
    """Each image's attention over the others should be its row of `wanted`."""

    wanted: Floats
    scale: float

    def __call__(self, features: Floats) -> Floats:
        return peer_loss_gradient(features, self.wanted, self.scale)


Lesson = tuple[Floats, CopyLoss | PeerLoss]


def lessons_at_once(values: int) -> int:
    """Return how many lessons to hold in memory, if the images of each have so many values."""
    return max(_VALUES_AT_ONCE // values, 1)


class Targets(NamedTuple):
    """What some lessons ask. Each has both losses, one of which has no weight."""

    images: Floats  # (step, image, ...)
    features: Floats  # of a `CopyLoss`
    peers: Floats  # of a `PeerLoss`
    numbers: Floats  # (step, 3): the former's weight, the latter's scale, and the learning rate

    @classmethod
    def of(cls, model: Model, lessons: Sequence[Lesson], rates: Sequence[float]) -> Self:
        """Raises `ValueError` if a loss does not fit its images."""
        images = np.stack([images for images, _ in lessons], dtype=np.float32)
        steps, count = images.shape[:2]
        sizes = (count, model.features), (count, count), (3,)
        features, peers, numbers = (np.zeros((steps, *size), np.float32) for size in sizes)
        for step, ((_, loss), rate) in enumerate(zip(lessons, rates, strict=True)):
            if isinstance(loss, CopyLoss):
                features[step], numbers[step] = loss.wanted, (1, 0, rate)
            else:
                peers[step], numbers[step] = loss.wanted, (0, loss.scale, rate)
        return cls(images, features, peers, numbers)

    @classmethod
    def of_each_size(
        cls, model: Model, lessons: Sequence[Lesson], rates: Sequence[float]
    ) -> Iterator[Self]:
        """Yield the targets of each run of lessons that have equally many images."""
        for _, run in groupby(zip(lessons, rates, strict=True), lambda step: len(step[0][0])):
            yield cls.of(model, *zip(*run, strict=True))


@runtime_checkable
class LessonEngine(Protocol):
    """An engine that takes many lessons in a row, in compiled code or on its device."""

    def fit_lessons(
        self, learner: Learner, lessons: Sequence[Lesson], rates: Sequence[float], *, muon: bool
    ) -> None:
        """Take a step of Adam, or of Muon, on each lesson. The head stays as it is."""

    def embed_each(self, weights: Floats, batches: Floats) -> Floats:
        """Return (batch, image, features). Each batch is normalised by its own statistics."""
