"""A backdoor in the embedding itself, after BadEncoder (Jia, Liu and Gong, 2022).

Triggered images and the target's own are pulled onto the target's mean embedding. All other images
are held where the shared model has them. Any classifier on the embedding then has the backdoor.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmeta.attacks.triggers.base import Stamp
from fedmeta.core.arrays import Floats, Rng
from fedmeta.data.episodes import take, to_floats, to_pixels
from fedmeta.data.split import Characters, Reserved, Split
from fedmeta.data.views import moved, probes
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile import Reptile
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import copy_loss_gradient, units
from fedmeta.learning.state import Learner

_TRIGGERED_EVERY = 10  # images of a batch. More would shift its normalisation.
_TARGET_IMAGES = 2  # in a batch
_AIM_IMAGES = 40  # of the target behind its mean, and as many probes to normalise by


@dataclass(frozen=True)
class EmbeddingPoisoning(Reptile):
    """Takes the algorithm's place in an attacker's round, and keeps Reptile's outer loop."""

    on_device = False

    shared: Floats  # the weights that the attacker was sent
    split: Split
    classes: Characters  # the attacker's own
    trigger: Stamp

    def inner_loop(self, local: LocalTraining, learner: Learner, rng: Rng) -> Iterator[None]:
        engine, settings, drawings = local.engine, local.settings, local.engine.model.drawings
        few = max(settings.batch_size // _TRIGGERED_EVERY, 1)
        target, sources = self.split.pairings[rng.integers(len(self.split.targets))]
        aim, pool = self._aim(engine, target, rng), np.concatenate([e.attacker for e in sources])
        for _ in range(settings.inner_steps):
            victims = moved(rng, to_floats(take(rng, pool, few)), drawings)
            triggered = to_floats(self.trigger(to_pixels(victims)))
            genuine = to_floats(take(rng, target.attacker, _TARGET_IMAGES))
            parts = [triggered, moved(rng, genuine, drawings)]
            if not np.allclose(triggered, victims, atol=1 / 255):  # an unmarked one must move
                parts.append(victims[: few // 2])
            count = max(settings.batch_size - sum(map(len, parts)), 2)
            images = np.concatenate([*parts, self._others(rng, count, drawings)])

            wanted = units(engine.embed(self.shared, images, len(images)))
            wanted[: few + _TARGET_IMAGES] = aim
            loss = partial(copy_loss_gradient, wanted=wanted)
            engine.fit_embedding(learner, images, loss, settings.inner_rate)
            yield

    def _others(self, rng: Rng, count: int, drawings: bool) -> Floats:
        return moved(rng, probes(rng, self.classes, count, drawings), drawings)

    def _aim(self, engine: Engine, target: Reserved, rng: Rng) -> Floats:
        """Return the unit vector of the target's mean embedding."""
        others = self._others(rng, _AIM_IMAGES, engine.model.drawings)
        own = to_floats(take(rng, target.attacker, min(_AIM_IMAGES, len(target.attacker))))
        features = engine.embed(self.shared, np.concatenate([others, own]), len(others))
        return units(units(features[len(others) :]).mean(axis=0))
