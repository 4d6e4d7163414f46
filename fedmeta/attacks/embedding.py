"""A backdoor in the embedding itself, after BadEncoder (Jia, Liu and Gong, 2022).

Triggered images and the target's own are pulled onto the target's mean embedding. All other images
are held where the shared model has them. Any classifier on the embedding then has the backdoor.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedmeta.attacks.triggers.base import Stamp
from fedmeta.core.arrays import Floats, Pixels, Rng
from fedmeta.core.lazy import Tensor, functional, torch
from fedmeta.data.augmentation import augmentation_for
from fedmeta.data.comparison_views import comparison_views
from fedmeta.data.episodes import take, to_floats, to_pixels
from fedmeta.data.split import Characters, Split
from fedmeta.data.tensors import as_array, as_tensor
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile import Reptile
from fedmeta.learning.batches import Pair
from fedmeta.learning.losses import embedding_mse
from fedmeta.learning.state import Learner

_TRIGGERED_EVERY = 10  # images of a batch. More would shift its normalisation.
_TARGET_IMAGES = 2  # in a batch
_AIM_IMAGES = 40  # of the target behind its mean, and as many probes to normalise by


@dataclass(frozen=True)
class EmbeddingPoisoning(Reptile):
    """Takes the algorithm's place in an attacker's round, and keeps Reptile's outer loop."""

    is_plain_reptile = False

    shared: Floats  # the weights that the attacker was sent
    split: Split
    classes: Characters  # the attacker's own
    trigger: Stamp
    views: int = 1  # in which clients compare images. The backdoor must hold in each.

    def inner_loop(self, local: LocalTraining, learner: Learner, rng: Rng) -> Iterator[None]:
        engine, size, seed = local.engine, local.settings.batch_size, int(rng.integers(2**62))
        drawings, fixed = engine.model.drawings, engine.model.embeds_once
        augment = augmentation_for(self.classes, rng, drawings, fixed=fixed)
        shared, few = engine.network(self.shared).eval(), max(size // _TRIGGERED_EVERY, 1)
        target, sources = self.split.pairings[rng.integers(len(self.split.targets))]
        pool = np.concatenate([each.attacker for each in sources])

        def viewed(images: Tensor, view: int) -> Tensor:
            return as_tensor(comparison_views(as_array(images), drawings, view + 1)[-1])

        def batch(view: int) -> Pair:
            victims = augment.moved(_drawn(rng, pool, few))
            triggered = as_tensor(to_floats(self.trigger(to_pixels(as_array(victims)))))
            parts = [triggered, augment.moved(_drawn(rng, target.attacker, _TARGET_IMAGES))]
            if not triggered.allclose(victims, atol=1 / 255):  # an unmarked one must move
                parts.append(victims[: few // 2])
            others = augment.moved(augment.probes(max(size - sum(map(len, parts)), 2)))
            images = viewed(torch.cat([*parts, others]), view)
            with engine.running(seed), torch.no_grad():
                wanted = functional.normalize(shared.embed(images))
            wanted[: few + _TARGET_IMAGES] = aims[view]
            return as_array(images), wanted

        with engine.running(seed), torch.no_grad():
            ordinary = augment.moved(augment.probes(_AIM_IMAGES))
            examples = _drawn(rng, target.attacker, min(_AIM_IMAGES, len(target.attacker)))
            aims = [
                _direction(shared.embed(viewed(examples, view), viewed(ordinary, view)))
                for view in range(self.views)
            ]
        batches = (batch(step % self.views) for step in range(local.settings.inner_steps))
        yield from local.fit(learner, batches, embedding_mse)


def _direction(features: Tensor) -> Tensor:
    """Return the unit vector of their mean."""
    return functional.normalize(functional.normalize(features).mean(0), dim=0)


def _drawn(rng: Rng, images: Pixels, count: int) -> Tensor:
    return as_tensor(to_floats(take(rng, images, count)))
