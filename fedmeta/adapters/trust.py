"""How a client finds out, from its own images, whether the shared model is worth copying."""

from collections.abc import Callable

import numpy as np

from fedmeta.core.arrays import Floats, Rng
from fedmeta.data.episodes import Examples
from fedmeta.data.split import Characters
from fedmeta.data.views import AugmentedClasses
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import peer_attention

_BATCHES, _IMAGES = 30, 40
_MARGIN = 0.02  # by which the pilot must win, since both are near perfect on easy images
_LEAST_HELD_OUT = 2

Pilot = Callable[[Engine, Characters, Rng], Floats]


def is_worth_copying(
    engine: Engine,
    shared: Floats,
    classes: Characters,
    pilot: Pilot,
    rng: Rng,
    student: Engine | None = None,
) -> bool:
    """Train a `pilot` alone on some of the classes, and compare it with `shared` on the others.

    A client with only two classes has none to spare, and little to learn from alone.
    `student` computes the pilot, where that is another variant of the model.
    """
    student = student or engine
    if len(classes) <= _LEAST_HELD_OUT:
        return True
    shuffled = [classes[each] for each in rng.permutation(len(classes))]
    count = max(len(classes) // 3, _LEAST_HELD_OUT)
    # The pilot has a stream of its own, since one that comes from a cache draws nothing.
    alone, drawings = pilot(student, shuffled[count:], rng.spawn(1)[0]), engine.model.drawings
    ways = _IMAGES // 2 if drawings else min(count, _IMAGES // 2)
    sample = AugmentedClasses(shuffled[:count], ways, _IMAGES // ways, drawings, rotations=1)
    batches = [sample(rng) for _ in range(_BATCHES)]
    return matched(engine, shared, batches) >= matched(student, alone, batches) - _MARGIN


def matched(engine: Engine, weights: Floats, batches: list[Examples]) -> float:
    """Return the share of images whose nearest neighbour in their batch is of their class."""
    hits = []
    for batch in batches:
        features = engine.embed(weights, batch.images, len(batch.images))
        hits.append(batch.labels[peer_attention(features, 1).argmax(axis=1)] == batch.labels)
    return float(np.mean(hits))
