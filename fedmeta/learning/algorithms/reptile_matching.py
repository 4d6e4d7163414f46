"""Reptile whose inner loss is a matching network's.

A supervised head learns little from a client with few classes. A loss that compares images needs
no head, so every step can meet new classes, most of them made by augmentation.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.settings import positive, setting
from fedmeta.core.workers import raise_if_stopped
from fedmeta.data.episodes import Examples, Sampler
from fedmeta.data.views import AugmentedClasses
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile import Reptile
from fedmeta.learning.engines.base import STEPS_PER_TURN
from fedmeta.learning.lessons import Lesson, LessonEngine, PeerLoss, lessons_at_once
from fedmeta.learning.losses import same_class
from fedmeta.learning.state import Learner
from fedmeta.models.base import Model

if TYPE_CHECKING:
    from fedmeta.data.split import ClientData


@dataclass
class ReptileMatching(Reptile):
    name = "reptile_matching"
    about = "is Reptile with a matching network's loss on augmented images as its inner loss"
    adapter = "class_means"
    on_device = False

    inner_scale: float = setting(25.0, "What the inner loss multiplies cosines by.", positive(80))
    inner_shots: int = setting(2, "The images of each class in an inner step.", (2, 100))

    def sampler(self, data: "ClientData", model: Model, shots: int, batch_size: int) -> Sampler:
        ways, shots = max(batch_size // self.inner_shots, 2), self.inner_shots
        return AugmentedClasses(data.training, ways, shots, model.drawings, data.rotations)

    def inner_loop(self, local: LocalTraining, learner: Learner, rng: Rng) -> Iterator[None]:
        """Each step draws a new batch, in which every image must find the others of its class."""
        steps, shape = local.settings.inner_steps, local.engine.model.image_shape
        turn = min(STEPS_PER_TURN, lessons_at_once(local.settings.batch_size * math.prod(shape)))
        for first in range(0, steps, turn):
            if first:
                yield
            batches = _drawn(local.sample, rng, min(turn, steps - first))
            self.descend(local, learner, map(self._lesson, batches))

    def descend(self, local: LocalTraining, learner: Learner, lessons: Iterator[Lesson]) -> None:
        engine, rate = local.engine, local.settings.inner_rate
        if isinstance(engine, LessonEngine):
            drawn = list(lessons)
            engine.fit_lessons(learner, drawn, [rate] * len(drawn), muon=False)
        else:
            for images, loss in lessons:
                engine.fit_embedding(learner, images, loss, rate)

    def _lesson(self, batch: Examples) -> Lesson:
        raise_if_stopped()
        return batch.images, PeerLoss(_peers(tuple(batch.labels.tolist())), self.inner_scale)


@lru_cache(4)
def _peers(labels: tuple[int, ...]) -> Floats:
    """Most batches have the same labels."""
    return same_class(np.array(labels))


def _drawn(sample: Sampler, rng: Rng, count: int) -> list[Examples]:
    if isinstance(sample, AugmentedClasses):
        return sample.several(rng, count)
    return [sample(rng) for _ in range(count)]
