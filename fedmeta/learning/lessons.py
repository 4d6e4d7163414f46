"""A lesson is a batch of images with a loss of their features, as data that a GPU can be sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from fedmeta.arrays import Floats
from fedmeta.learning.losses import copy_loss_gradient, peer_loss_gradient
from fedmeta.learning.state import Learner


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


@runtime_checkable
class LessonEngine(Protocol):
    """An engine that takes many lessons in a row with its weights and losses on its device."""

    def fit_lessons(
        self, learner: Learner, lessons: Sequence[Lesson], rates: Sequence[float], *, muon: bool
    ) -> None:
        """Take a step of Adam, or of Muon, on each lesson. The head stays as it is."""

    def embed_each(self, weights: Floats, batches: Floats) -> Floats:
        """Return (batch, image, features). Each batch is normalised by its own statistics."""
