"""Reptile whose inner loss is a matching network's.

A supervised head learns little from a client with few classes. A loss that compares images needs
no head, so every step can meet new classes, most of them made by augmentation.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedmeta.core.arrays import Rng
from fedmeta.core.settings import positive, setting
from fedmeta.data.episodes import Sampler
from fedmeta.data.views import AugmentedClasses
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile import Reptile
from fedmeta.learning.batches import Pair, batches_at_once
from fedmeta.learning.engine import STEPS_PER_TURN
from fedmeta.learning.losses import MatchingLoss
from fedmeta.learning.optimizers import Adam, Optimizer
from fedmeta.learning.state import Learner
from fedmeta.models.base import Model

if TYPE_CHECKING:
    from fedmeta.data.split import ClientData


@dataclass
class ReptileMatching(Reptile):
    name = "reptile_matching"
    about = "is Reptile with a matching network's loss on augmented images as its inner loss"
    default_adapter = "class_means"
    is_plain_reptile = False
    inner_optimizer: ClassVar[type[Optimizer]] = Adam

    inner_scale: float = setting(25.0, "What the inner loss multiplies cosines by.", positive(80))
    inner_shots: int = setting(2, "The images of each class in an inner step.", (2, 100))

    def episode_sampler(
        self, data: "ClientData", model: Model, shots: int, batch_size: int
    ) -> Sampler:
        ways, shots = max(batch_size // self.inner_shots, 2), self.inner_shots
        return AugmentedClasses(data.training, ways, shots, model.drawings, data.rotations)

    def inner_loop(self, local: LocalTraining, learner: Learner, rng: Rng) -> Iterator[None]:
        """Each step draws a new batch, in which every image must find the others of its class."""
        optimizer = self.inner_optimizer(local.settings.inner_rate)
        yield from local.fit(
            learner, _batches(local, rng), MatchingLoss(self.inner_scale), optimizer
        )


def _batches(local: LocalTraining, rng: Rng) -> Iterator[Pair]:
    """Draw a turn's batches together, which for drawings is one call of a kernel."""
    sample, steps = local.sample, local.settings.inner_steps
    values = local.settings.batch_size * math.prod(local.engine.model.image_shape)
    for first in range(0, steps, turn := min(STEPS_PER_TURN, batches_at_once(values))):
        count = min(turn, steps - first)
        if isinstance(sample, AugmentedClasses):
            drawn = sample.several(rng, count)
        else:
            drawn = [sample(rng) for _ in range(count)]
        yield from ((each.images, each.labels) for each in drawn)
